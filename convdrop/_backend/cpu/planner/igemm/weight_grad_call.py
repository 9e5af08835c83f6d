"""Writes a model and its block down as the struct that pyx/conv/igemm/igemm_weight_grad.pyx runs."""

from math import prod
from typing import TypedDict

from convdrop._backend.cpu.planner.igemm.layouts import (
    INNERMOST,
    Block,
    Blocked,
    Panels,
    Window,
    WindowOrder,
    blocked,
    gradient_in_place,
    packed_gradient,
    panels_struct,
    window_layout,
)
from convdrop._backend.cpu.planner.igemm.micro_kernel import tiles_of
from convdrop._backend.cpu.planner.igemm.weight_grad_blocks import choose_parts
from convdrop._backend.cpu.planner.igemm.weight_grad_model import DepthwiseLayout, WeightGradModel
from convdrop._backend.cpu.planner.plans import KernelCall, Scratch
from convdrop._backend.cpu.planner.problem import WeightStrides
from convdrop._backend.cpu.planner.sizes import whole_lines
from convdrop._backend.cpu.planner.tuning import Lanes
from convdrop._core.counts import ceil_div
from convdrop._native import igemm_weight_grad
from convdrop._native.pairwise import slots_needed


class WeightGradTiling(TypedDict):
    """The struct of pyx/conv/igemm/igemm_weight_grad.pyx."""

    window: Window
    panels: Panels
    groups: int
    in_channels: int
    out_channels: int
    positions: int
    group_block: int
    group_blocks: int
    channel_block: int
    channel_blocks: int
    out_block: int
    out_blocks: int
    parts: int
    out_strides: WeightStrides
    results: list[Blocked]
    result_bytes: int
    window_bytes: int
    tree_bytes: int
    max_points: int
    max_runs: int
    max_pieces: int
    steps: int
    depthwise: DepthwiseLayout
    skips: bool
    taps_inside: bool
    workers: int


def kernel_call(model: WeightGradModel, block: Block, workers: int) -> KernelCall:
    problem, tile = model.problem, model.tile
    order: WindowOrder = "in place" if model.source_in_place else model.order
    window = window_layout(problem, block, order, model.skips, model.lanes, deinterleave=False)
    sums_strides, sums_bytes = model.sums_layout(block)
    results = [blocked(stride) for stride in sums_strides]
    depthwise, ring_bytes = model.depthwise_layout(sums_strides.column)
    if model.gradient_in_place:
        packing = gradient_in_place(problem, tile, as_planes=model.transposes)
    else:
        packing = packed_gradient(problem, block, tile)

    group_blocks = ceil_div(problem.groups, block.groups)
    channel_blocks = ceil_div(problem.in_channels, block.in_channels)
    out_blocks = ceil_div(problem.out_channels, block.out_channels)
    blocks = group_blocks * channel_blocks * out_blocks
    parts = choose_parts(model, blocks, workers, sums_bytes)
    boxes = blocks * problem.count_boxes(block.box)
    prefetch = model.plan_prefetch(model.wants_prefetch(), block, model.count_steps(), boxes)
    has_one_panel = order == "one vector of groups" or block.out_channels <= tile.width * model.out_lanes
    is_depthwise = model.lanes == Lanes.GROUPS and problem.in_channels == tile.width == 1
    panels = panels_struct(
        tile,
        packing,
        window,
        results,
        window_step=window["axes"][INNERMOST]["step_bytes"],
        sweep=1 if has_one_panel else block.out_channels,
        depth=igemm_weight_grad.CHUNK,
        longest_run=prefetch.longest_run,
        slides=is_depthwise and problem.width.stride == problem.width.dilation == 1,
    )
    runs = prod(block.box[:-1]) * ceil_div(block.box[-1], panels["longest_run"])
    tiling: WeightGradTiling = {
        "window": window,
        "panels": panels,
        "groups": problem.groups,
        "in_channels": problem.in_channels,
        "out_channels": problem.out_channels,
        "positions": problem.positions,
        "group_block": block.groups,
        "group_blocks": group_blocks,
        "channel_block": block.in_channels,
        "channel_blocks": channel_blocks,
        "out_block": block.out_channels,
        "out_blocks": out_blocks,
        "parts": parts,
        "out_strides": problem.weight_strides,
        "results": results,
        "result_bytes": whole_lines(sums_bytes),
        "window_bytes": window["bytes"] + ring_bytes,
        "tree_bytes": slots_needed(model.chunks, parts) * whole_lines(sums_bytes),
        "max_points": problem.taps * block.in_channels,
        "max_runs": min(runs, igemm_weight_grad.CHUNK),
        "max_pieces": prefetch.pieces,
        "steps": prefetch.steps,
        "depthwise": depthwise,
        "skips": any(model.skips),
        "taps_inside": model.takes_adjacent_taps(),
        "workers": min(workers, blocks * parts),
    }
    return KernelCall(
        kernel=model.kernel_name(),
        tiles={**tiles_of(tile, block), "parts": (parts,)},
        traits=model.traits(prefetch, ("packs source", window["bytes"]), ("packs gradient", packing.bytes)),
        scratch=_scratch(tiling, blocks),
        problem=problem,
        tiling=tiling,
        runner=igemm_weight_grad.Runner,
        skips_padding=any(model.skips),
    )


def _scratch(tiling: WeightGradTiling, blocks: int) -> Scratch:
    # A block that is summed in one part is written at once, so its worker can use the same tree for the next.
    trees = blocks * tiling["parts"] if tiling["parts"] > 1 else tiling["workers"]
    own = igemm_weight_grad.bookkeeping_bytes(tiling["max_points"], tiling["max_runs"])
    own += whole_lines(tiling["window_bytes"]) + whole_lines(tiling["panels"]["bytes"])
    return Scratch(trees * (tiling["tree_bytes"] + igemm_weight_grad.TREE_HEADER_BYTES), own, tiling["workers"])

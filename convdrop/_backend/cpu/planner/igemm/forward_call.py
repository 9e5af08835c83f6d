"""Writes a model and its block down as the struct that pyx/conv/igemm/igemm.pyx runs."""

from math import prod
from typing import NamedTuple, TypedDict

from convdrop._backend.cpu.planner.igemm.forward_model import ForwardModel
from convdrop._backend.cpu.planner.igemm.layouts import (
    CHANNEL,
    GROUP,
    INNERMOST,
    Block,
    Blocked,
    PanelLayout,
    Panels,
    RegisterTile,
    Window,
    WindowOrder,
    blocked,
    packed_weights,
    panels_struct,
    window_layout,
)
from convdrop._backend.cpu.planner.igemm.micro_kernel import tiles_of
from convdrop._backend.cpu.planner.plans import KernelCall, Scratch
from convdrop._backend.cpu.planner.problem import ActivationStrides
from convdrop._backend.cpu.planner.sizes import spread, whole_lines
from convdrop._backend.cpu.planner.tuning import Lanes
from convdrop._core.counts import ceil_div, round_up
from convdrop._native import igemm


class ConvTiling(TypedDict):
    """The struct of pyx/conv/igemm/igemm.pyx."""

    window: Window
    panels: Panels
    groups: int
    in_channels: int
    out_channels: int
    boxes: int
    group_block: int
    group_blocks: int
    out_block: int
    out_blocks: int
    out_strides: ActivationStrides
    results: list[Blocked]
    staging_bytes: int
    max_points: int
    max_runs: int
    max_masks: int
    max_pieces: int
    steps: int
    group_block_bytes: int
    out_block_bytes: int
    packed_bytes: int
    slabs: int
    most_streamed_bytes: int
    lead_points: int
    shares_panels: bool
    skips: bool
    workers: int


def _results_layout(model: ForwardModel, block: Block, window: Window) -> tuple[list[Blocked], int]:
    """Where the tiles store, and the bytes of that if it is not the output itself."""
    problem, itemsize = model.problem, model.problem.itemsize
    if model.stores_in_place:
        strides = problem.output_strides
        layout = [blocked(each.strides.output * each.phases, each.phases, each.strides.output) for each in problem.axes]
        return [*layout, blocked(strides.group), blocked(strides.channel)], 0
    if model.over_points:
        return _planar_staging(model, block, window)
    groups, out_channels = round_up(block.groups, model.group_lanes), round_up(block.out_channels, model.out_lanes)
    if model.lanes == Lanes.CHANNELS:
        layout = [blocked(out_channels * itemsize), blocked(itemsize)]
    else:
        layout = [blocked(itemsize), blocked(groups * itemsize)]
    pitch = spread(groups * out_channels * itemsize)
    for axis, side in zip(problem.axes[::-1], block.box[::-1], strict=True):
        layout.insert(0, blocked(pitch * axis.phases, axis.phases, pitch))
        pitch *= side
    return layout, pitch


def _planar_staging(model: ForwardModel, block: Block, window: Window) -> tuple[list[Blocked], int]:
    """Each phase's results lie like the window, so that one vector can run on from a row into the next."""
    problem = model.problem
    counts = [ceil_div(side, axis.phases) for axis, side in zip(problem.axes, block.box, strict=True)]
    if model.reads_in_place:
        steps = [prod(counts[level + 1 :]) * problem.itemsize for level in range(len(counts))]
    else:
        steps = [axis["step_bytes"] for axis in window["axes"]]
    last = sum([(count - 1) * step for count, step in zip(counts, steps, strict=True)])
    pitch = whole_lines(last + problem.vector_bytes)
    layout: list[Blocked] = []
    for axis, side, step in zip(problem.axes[::-1], block.box[::-1], steps[::-1], strict=True):
        layout.insert(0, blocked(step, axis.phases, pitch))
        pitch *= min(axis.phases, side)
    plane = spread(pitch)
    return [*layout, blocked(block.out_channels * plane), blocked(plane)], block.groups * block.out_channels * plane


def _max_points(model: ForwardModel, block: Block) -> int:
    """In one class of a box."""
    problem = model.problem
    *outer_steps, row_steps = [ceil_div(side, axis.phases) for axis, side in zip(problem.axes, block.box, strict=True)]
    return prod(outer_steps) * ceil_div(row_steps, problem.vector if model.over_points else 1)


class _SharedPanels(NamedTuple):
    """How the panels of all the blocks lie, if they are packed before the first task."""

    out_block_bytes: int  # from one block of output channels to the next
    group_block_bytes: int  # likewise of groups
    bytes: int


def _shared_panels(model: ForwardModel, block: Block, tile: RegisterTile, packing: PanelLayout) -> _SharedPanels:
    problem = model.problem
    if not problem.is_packed:
        group_block_bytes = ceil_div(problem.out_channels, block.out_channels) * packing.bytes
        group_blocks = ceil_div(problem.groups, block.groups)
        return _SharedPanels(packing.bytes, group_block_bytes, group_blocks * group_block_bytes)
    # The panels lie as in one block of everything, so plans with other blocks can read the same bytes.
    panel_channels, pitch = tile.width * tile.out_lanes, packing.layout[CHANNEL]["outer"]
    unit = ceil_div(problem.out_channels, panel_channels) * pitch
    block_panels, block_units = block.out_channels // panel_channels, block.groups // tile.group_lanes
    return _SharedPanels(block_panels * pitch, block_units * unit, model.units * unit)


def kernel_call(model: ForwardModel, block: Block, workers: int) -> KernelCall:
    problem, skips = model.problem, any(model.skips) or any(model.crops)
    tile = model.tile_of(model.width, model.points)
    order: WindowOrder = "in place" if model.reads_in_place else model.window_order()
    window = window_layout(problem, block, order, model.skips, model.lanes, model.over_points)
    for described, crops in zip(window["axes"], model.crops, strict=True):
        described["crops"] = crops
    results, staging_bytes = _results_layout(model, block, window)
    packing = packed_weights(problem, block, tile)
    if skips:
        packing = packing._replace(has_gaps=True)  # the search for a weight that is not finite reads every byte

    window_step, row = window["layout"][CHANNEL]["outer"], window["axes"][INNERMOST]
    if problem.in_channels == 1 and row["strips"] == 1 and model.lanes != Lanes.MASKED and not model.streams:
        # With one channel, a run goes along the taps of a row.
        entries = (problem.width.offset(row["tap_period"]) - problem.width.offset(0)) // row["spacing"]
        window_step = entries * row["entry_bytes"]
        packing.layout[INNERMOST] = blocked(packing.header * row["tap_period"])
    is_depthwise = model.lanes == Lanes.GROUPS and problem.in_channels == tile.width == 1
    slides = is_depthwise and abs(window_step) == row["step_bytes"]

    boxes, group_blocks = problem.count_boxes(block.box), ceil_div(problem.groups, block.groups)
    out_blocks = ceil_div(problem.out_channels, block.out_channels)
    blocks = group_blocks * out_blocks
    tiles = model.units * model.points / tile.height * ceil_div(model.columns, tile.width)
    wanted = model.wants_prefetch(tile.height, slides)
    prefetch = model.plan_prefetch(wanted, block, tiles * model.depth * model.unskipped, boxes * blocks)
    panels = panels_struct(
        tile,
        packing,
        window,
        results,
        window_step=window_step,
        sweep=model.choose_sweep(block, order),
        depth=model.choose_depth(packing.header),
        longest_run=prefetch.longest_run,
        slides=slides,
    )
    max_points, shared = _max_points(model, block), _shared_panels(model, block, tile, packing)
    tile_steps = int(model.depth) * ceil_div(block.out_channels, tile.width * tile.out_lanes)
    tiling: ConvTiling = {
        "window": window,
        "panels": panels,
        "groups": problem.groups,
        "in_channels": problem.in_channels,
        "out_channels": problem.out_channels,
        "boxes": boxes,
        "group_block": block.groups,
        "group_blocks": group_blocks,
        "out_block": block.out_channels,
        "out_blocks": out_blocks,
        "out_strides": problem.output_strides,
        "results": results,
        "staging_bytes": staging_bytes,
        "max_points": max_points,
        "max_runs": problem.taps * ceil_div(problem.in_channels, panels["longest_run"]),
        "max_masks": (1 + problem.taps) * max_points if model.lanes == Lanes.MASKED else 0,
        "max_pieces": prefetch.pieces,
        "steps": prefetch.steps,
        "group_block_bytes": shared.group_block_bytes,
        "out_block_bytes": shared.out_block_bytes,
        "packed_bytes": shared.bytes,
        "slabs": ceil_div(problem.taps * problem.in_channels, panels["depth"]) if model.streams else 0,
        "most_streamed_bytes": 2 * model.tuning.window_bytes,
        "lead_points": tile.height * ceil_div(model.tuning.output_lead_steps, tile_steps),
        "shares_panels": problem.is_packed or (boxes > 1 and blocks > 1),
        "skips": skips,
        "workers": min(workers, boxes * blocks),
    }
    return KernelCall(
        kernel="igemm_short_reduction" if model.is_short else model.kernel,
        tiles=tiles_of(tile, block),
        traits=model.traits(prefetch, ("packs source", window["bytes"]), ("stages output", staging_bytes)),
        scratch=_scratch(tiling, problem.is_packed),
        problem=problem,
        tiling=tiling,
        runner=igemm.Runner,
        skips_padding=skips,
        packing=(tile.width, tile.out_lanes, tile.group_lanes, *[each["outer"] for each in packing.layout[:GROUP]]),
    )


def _scratch(tiling: ConvTiling, is_packed: bool) -> Scratch:
    own = igemm.bookkeeping_bytes(tiling["max_points"], tiling["max_runs"], tiling["max_masks"])
    own += whole_lines(tiling["window"]["bytes"]) + whole_lines(tiling["staging_bytes"])
    if tiling["shares_panels"]:
        return Scratch(0 if is_packed else whole_lines(tiling["packed_bytes"]), own, tiling["workers"])
    return Scratch(0, own + whole_lines(tiling["panels"]["bytes"]), tiling["workers"])

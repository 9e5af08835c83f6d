"""The shapes of the micro-kernel's packed operands: the window and the panels.

Each TypedDict mirrors a struct of pyx/conv/igemm/window.pxd, pyx/conv/igemm/panels.pxd or pyx/loops/strided.pxd,
which describes its fields. Cython converts one to the other. A layout has six axes: four that are walked or summed,
the group, and the channel.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import Literal, NamedTuple, TypedDict

from convdrop._backend.cpu.planner.problem import ActivationStrides, Problem, WeightStrides
from convdrop._backend.cpu.planner.sizes import spread, whole_lines
from convdrop._backend.cpu.planner.tuning import Lanes
from convdrop._core.counts import ceil_div, round_up

INNERMOST, GROUP, CHANNEL = 3, 4, 5

# What lies side by side in a window. "in place" is no window at all: the kernel reads the source.
WindowOrder = Literal["positions", "channels", "one vector of groups", "all groups", "in place"]


class Blocked(TypedDict):
    width: int
    inner: int
    outer: int


class WindowAxis(TypedDict):
    size: int
    source_size: int
    taps: int
    stride: int
    dilation: int
    padding: int
    transposed: bool
    phases: int
    tap_period: int
    box: int
    boxes: int
    strips: int
    length: int
    spacing: int
    strip_bytes: int
    entry_bytes: int
    step_bytes: int
    skips: bool
    masks: bool
    crops: bool
    reads_padding: bool


class Window(TypedDict):
    axes: list[WindowAxis]
    source_strides: ActivationStrides
    layout: list[Blocked]
    bytes: int
    overread: bool


class Panels(TypedDict):
    lanes: Lanes
    width: int
    height: int
    group_lanes: int
    out_lanes: int
    source_strides: ActivationStrides | WeightStrides
    layout: list[Blocked]
    header: int
    bytes: int
    plane_stride: int
    window_unit: int
    panel_unit: int
    out_unit: int
    out_column: int
    window_step: int
    sweep: int
    depth: int
    longest_run: int
    has_gaps: bool
    slides: bool


class Block(NamedTuple):
    """The part of a problem that is in the cache at one time."""

    box: list[int]  # its sides, in positions
    groups: int
    in_channels: int
    out_channels: int

    @property
    def positions(self) -> int:
        return prod(self.box)


class RegisterTile(NamedTuple):
    lanes: Lanes
    height: int  # in points
    width: int  # in columns
    out_lanes: int  # output channels in a column
    group_lanes: int  # groups in a unit


class PanelLayout(NamedTuple):
    """Where the panels' operand comes from, and how it lies when the kernel reads it."""

    source_strides: ActivationStrides | WeightStrides
    layout: list[Blocked]
    header: int  # the bytes of the bias row
    bytes: int  # 0 if it is read in place
    unit_stride: int
    plane_stride: int  # between the lanes, if the kernel transposes them itself
    has_gaps: bool


def blocked(outer: int, width: int = 1, inner: int = 0) -> Blocked:
    """An axis on which index i lies at byte i % width * inner + i // width * outer."""
    return {"width": width, "inner": inner, "outer": outer}


def _entry_bytes(problem: Problem, block: Block, order: WindowOrder) -> int:
    """The pitch of the window's innermost positions."""
    pixel = block.in_channels * problem.itemsize
    if order == "positions":
        return problem.itemsize
    if order == "channels":
        return spread(pixel) if block.in_channels >= problem.tuning.spread_window_channels else pixel
    if order == "one vector of groups":
        return pixel * problem.vector
    return spread(pixel * round_up(block.groups, problem.vector)) if order == "all groups" else 0


def _window_channels(problem: Problem, block: Block, order: WindowOrder, pitch: int) -> tuple[Blocked, Blocked, int]:
    """The group axis, the channel axis and the window's bytes, if its positions span `pitch` bytes."""
    itemsize, vector, groups, channels = problem.itemsize, problem.vector, block.groups, block.in_channels
    if order == "in place":
        return blocked(problem.source_strides.group), blocked(problem.source_strides.channel), 0
    if order == "positions":
        plane = spread(whole_lines(pitch) if pitch > problem.tuning.aligned_plane_bytes else pitch)
        return blocked(channels * plane), blocked(plane), groups * channels * plane
    if order == "channels":
        return blocked(pitch), blocked(itemsize), groups * pitch
    if order == "one vector of groups":
        return blocked(pitch, vector, itemsize), blocked(problem.vector_bytes), ceil_div(groups, vector) * pitch
    return blocked(itemsize), blocked(round_up(groups, vector) * itemsize), pitch


def window_layout(
    problem: Problem, block: Block, order: WindowOrder, skips: Sequence[bool], lanes: Lanes, deinterleave: bool
) -> Window:
    in_place, pitch = order == "in place", _entry_bytes(problem, block, order)
    axes: list[WindowAxis] = []
    for axis, side, skip in zip(problem.axes[::-1], block.box[::-1], skips[::-1], strict=True):
        strips, length, spacing = (1, 0, 1) if in_place else axis.strips(side, deinterleave)
        entry_bytes, reads_padding = axis.strides.source if in_place else pitch, axis.pads and not skip
        axes.append(
            {
                "size": axis.size,
                "source_size": axis.source_size,
                "taps": axis.taps,
                "stride": axis.stride,
                "dilation": axis.dilation,
                "padding": axis.padding,
                "transposed": axis.transposed,
                "phases": axis.phases,
                "tap_period": axis.phases // gcd(axis.phases, axis.dilation),
                "box": side,
                "boxes": ceil_div(axis.size, side),
                "strips": strips,
                "length": length,
                "spacing": spacing,
                "strip_bytes": 0,
                "entry_bytes": entry_bytes,
                "step_bytes": entry_bytes * (axis.stride // spacing),
                "skips": skip,
                "masks": reads_padding and in_place,
                "crops": False,
                "reads_padding": reads_padding,
            }
        )
        pitch *= length
    # The strips of every axis lie outside the entries of all of them.
    for described in axes:
        described["strip_bytes"] = pitch
        pitch *= described["strips"]
    axes.reverse()
    group, channel, size = _window_channels(problem, block, order, pitch)
    return {
        "axes": axes,
        "source_strides": problem.source_strides,
        "layout": [*[blocked(described["entry_bytes"]) for described in axes], group, channel],
        "bytes": size and size + problem.vector_bytes,  # the last vector may reach past the values
        "overread": lanes != Lanes.CHANNELS,
    }


def _packed(
    problem: Problem,
    block: Block,
    tile: RegisterTile,
    reduction: Sequence[int],
    source_strides: ActivationStrides | WeightStrides,
    is_weights: bool,
) -> PanelLayout:
    """Panels in which each step of a reduction over four axes is one dense row."""
    panel_channels = tile.width * tile.out_lanes
    row = panel_channels * tile.group_lanes * problem.itemsize
    layout, pitch = [blocked(row)], row * reduction[INNERMOST]
    tuning = problem.tuning
    if is_weights and pitch >= (tuning.packed_spread_bytes if problem.is_packed else tuning.spread_panel_bytes):
        pitch = spread(pitch)  # packing writes to all the taps of a channel at once
    for length in reversed(reduction[:INNERMOST]):
        layout.insert(0, blocked(pitch))
        pitch *= length
    header = row if is_weights else 0
    pitch += header
    unit = pitch * ceil_div(block.out_channels, panel_channels)
    layout.append(blocked(unit, tile.group_lanes, problem.itemsize))
    layout.append(blocked(pitch, panel_channels, tile.group_lanes * problem.itemsize))
    has_gaps = problem.out_channels % tile.out_lanes != 0 or problem.groups % tile.group_lanes != 0
    return PanelLayout(
        source_strides, layout, header, unit * ceil_div(block.groups, tile.group_lanes), unit, 0, has_gaps
    )


def packed_weights(problem: Problem, block: Block, tile: RegisterTile) -> PanelLayout:
    reduction = [*[axis.taps for axis in problem.axes[1:]], problem.in_channels]
    return _packed(problem, block, tile, reduction, problem.weight_strides, True)


def packed_gradient(problem: Problem, block: Block, tile: RegisterTile) -> PanelLayout:
    return _packed(problem, block, tile, block.box, problem.output_strides, False)


def gradient_in_place(problem: Problem, tile: RegisterTile, as_planes: bool) -> PanelLayout:
    strides = problem.output_strides
    layout = [blocked(stride) for stride in (*strides[:CHANNEL], strides.channel * tile.width * tile.out_lanes)]
    return PanelLayout(strides, layout, 0, 0, strides.group * tile.group_lanes, strides.channel * as_planes, False)


def panels_struct(
    tile: RegisterTile,
    packing: PanelLayout,
    window: Window,
    results: Sequence[Blocked],
    *,
    window_step: int,
    sweep: int,
    depth: int,
    longest_run: int | None,
    slides: bool,
) -> Panels:
    """All that the loops around the micro-kernel need. `longest_run` is None unless prefetches call for short runs."""

    def unit_stride(groups: Blocked) -> int:
        return groups["outer"] * tile.group_lanes // groups["width"]

    return {
        "lanes": tile.lanes,
        "width": tile.width,
        "height": tile.height,
        "group_lanes": tile.group_lanes,
        "out_lanes": tile.out_lanes,
        "source_strides": packing.source_strides,
        "layout": packing.layout,
        "header": packing.header,
        "bytes": packing.bytes,
        "plane_stride": packing.plane_stride,
        "window_unit": unit_stride(window["layout"][GROUP]),
        "panel_unit": packing.unit_stride,
        "out_unit": unit_stride(results[GROUP]),
        "out_column": results[CHANNEL]["outer"] * tile.out_lanes,
        "window_step": window_step,
        "sweep": sweep,
        "depth": depth,
        "longest_run": depth if longest_run is None else min(depth, longest_run),
        "has_gaps": packing.has_gaps,
        "slides": slides,
    }

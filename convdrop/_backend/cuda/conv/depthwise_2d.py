"""Plans gpu/conv/depthwise_2d.cu."""

from collections.abc import Sequence
from math import prod

from convdrop._backend.cuda.common.strided import small_divisors
from convdrop._backend.cuda.constants import THREADS, constant
from convdrop._backend.cuda.conv.window import CHANNEL_AXIS, GatherAxis, GatherWindow, has_quads_along
from convdrop._backend.cuda.launch import INT32_LIMIT, Fields, Launch, half_words
from convdrop._backend.cuda.ops import chain
from convdrop._backend.cuda.plan import DeviceOperand, Field, Plan, Pointer
from convdrop._core.counts import ceil_div
from convdrop._core.layout import dense_strides, extent

_MOST_PHASES = constant("conv/depthwise_2d.cu", "kMostPhases")
_FEW_TAPS, _MOST_TAPS = 3, 7  # on the last axis: there are kernels for these two lengths
_WINDOW_OVERHANG = 16  # a strip's window ends less than this many elements past the padded input


def _has_channel_quads(window: GatherWindow, source: DeviceOperand) -> bool:
    is_whole = has_quads_along(CHANNEL_AXIS, source.shape, source.strides) and window.groups % 4 == 0
    return is_whole and window.out_channels == 1 and source.address.starts_a_vector


def fits(window: GatherWindow, target: DeviceOperand, source: DeviceOperand, w: DeviceOperand) -> bool:
    outer, rows, columns = window.axes
    # An offset into the padding must fit too.
    reaches = [
        (axis.padded + axis.padding + _WINDOW_OVERHANG) * abs(each.source_stride)
        for axis, each in zip(window.spatial, window.axes, strict=True)
    ]
    spans = [high - low for low, high in (extent(each.shape, each.strides) for each in (target, source, w))]
    return (
        outer.source_size == outer.target_size == outer.kernel == 1
        and outer.shift == 0
        and window.fits_a_tile
        and max(max(spans) + sum(reaches), _MOST_PHASES**2 * prod(target.shape)) < INT32_LIMIT
        and max(rows.phases, columns.phases) <= _MOST_PHASES
        and columns.most_taps <= _MOST_TAPS
        and (columns.point_step, columns.tap_step) in ((1, 1), (2, 1), (1, -1))
        and (columns.source_stride == 1 or _has_channel_quads(window, source))
    )


def _axis_fields(axis: GatherAxis, weight_stride: int, points: int) -> Fields:
    """A `PlaneAxis`."""
    table: list[int] = []
    for index in range(axis.phases):
        taps = [tap for tap in range(axis.kernel) if (index + axis.shift - tap * axis.dilation) % axis.period == 0]
        first = taps[0] if taps else 0
        origin = (index + axis.shift - first * axis.dilation) // axis.period
        table += origin, first * weight_stride, len(taps), ceil_div(axis.target_size - index, axis.period)
    steps = axis.point_step, axis.tap_step, axis.period, axis.tap_period * weight_stride
    sides = axis.source_size, axis.source_stride, axis.target_stride
    return *sides, *steps, *small_divisors(points, axis.phases), *table, *[0] * (4 * _MOST_PHASES - len(table))


def add(
    plan: Plan,
    window: GatherWindow,
    target: DeviceOperand,
    source: DeviceOperand,
    w: DeviceOperand,
    epilogue_fields: Sequence[Field],
) -> None:
    _, rows, columns = window.axes
    channels, lanes = window.groups * window.out_channels, 4 if _has_channel_quads(window, source) else 1
    weights = w.address
    by_channel, by_tap = (window.weight.group, window.weight.out_channel), (rows.weight_stride, columns.weight_stride)
    if lanes == 4:

        def pack(into: Plan, packed: Pointer) -> None:
            strides = dense_strides(w.shape, (*range(1, len(w.shape)), 0))
            chain.operator(into, "copy", w.dtype, DeviceOperand(packed, w.shape, strides, w.dtype), [w])

        weights = plan.packed(w, "channels last", prod(w.shape) * w.dtype.itemsize, pack)
        by_channel, by_tap = (1, 0), (columns.kernel * channels, channels)
    strips = ceil_div(columns.points, 4)
    threads = window.batch * channels // lanes * window.phases * rows.points * strips
    counts = small_divisors(channels // lanes, window.out_channels)
    axes = *_axis_fields(rows, by_tap[0], rows.points), *_axis_fields(columns, by_tap[1], strips)
    fixed = half_words(threads, *window.source, *window.target, *by_channel, *counts, *axes)
    step = "back" if columns.tap_step < 0 else f"by_{columns.point_step}"
    kernel = f"{'nhwc' if lanes == 4 else 'nchw'}_{_FEW_TAPS if columns.most_taps <= _FEW_TAPS else _MOST_TAPS}_{step}"
    launch = Launch("conv/depthwise_2d", kernel, ceil_div(threads, THREADS), THREADS, fixed)
    plan.add(launch, target.dtype, target.address, source.address, weights, *epilogue_fields)

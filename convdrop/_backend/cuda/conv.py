"""Plans and launches gpu/conv.cu and gpu/depthwise.cu: the forward convolution and the input gradient."""

import struct
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from convdrop._backend.cuda.launch import Fields, Launch, divisors, over_threads, words
from convdrop._backend.cuda.queue import Queue
from convdrop._backend.cuda.tiles import LARGEST_COORDINATE, ceil_div, choose_tile, round_up
from convdrop._backend.cuda.volume import Axis, OperandStrides, three_axes
from convdrop._backend.protocol import Operand
from convdrop._core.geometry import Geometry

_POINTS, _CHANNELS, _CHANNEL_QUADS, _POINT_QUADS = range(4)
_VECTOR_BYTES = 16
_MOST_DIRECT_OUTS = 8
_OPERANDS, _ADDRESS = struct.Struct("4Qq"), struct.Struct("Q")


class _Gather(NamedTuple):
    """The `Axis` of gpu/window.cu."""

    source_size: int
    target_size: int
    source_stride: int
    target_stride: int
    weight_stride: int
    point_step: int
    tap_step: int
    shift: int
    dilation: int
    kernel: int
    period: int

    @staticmethod
    def of(axis: Axis, forward: bool) -> "_Gather":
        if forward:
            sides = axis.inputs, axis.outputs, axis.x_stride, axis.y_stride, axis.w_stride
            return _Gather(*sides, axis.stride, axis.dilation, -axis.padding, axis.dilation, axis.kernel, 1)
        sides = axis.outputs, axis.inputs, axis.y_stride, axis.x_stride, axis.w_stride
        tap_step = -axis.dilation // gcd(axis.stride, axis.dilation)
        return _Gather(*sides, 1, tap_step, axis.padding, axis.dilation, axis.kernel, axis.stride)

    @property
    def points(self) -> int:
        return ceil_div(self.target_size, self.period)

    @property
    def phases(self) -> int:
        return min(self.period, self.target_size)

    @property
    def tap_period(self) -> int:
        return self.period // gcd(self.period, self.dilation)

    @property
    def most_taps(self) -> int:
        return ceil_div(self.kernel, self.tap_period)

    def fields(self) -> Fields:
        common = self.period // self.tap_period
        inverse = pow(self.dilation // common, -1, self.tap_period)
        counts = divisors(self.kernel, self.points, self.phases, self.period, common, self.tap_period)
        return *self[:9], inverse, *divmod(self.kernel, self.tap_period), *counts


class _Window:
    """The `Window` of gpu/window.cu."""

    def __init__(self, forward: bool, geometry: Geometry, strides: OperandStrides) -> None:
        (x, w, y), self.batch, self.groups = strides, geometry.batch, geometry.groups
        ins, outs = geometry.in_channels // self.groups, geometry.out_channels // self.groups
        self.channels, self.outs = (ins, outs) if forward else (outs, ins)
        self.source, self.target = (x[:2], y[:2]) if forward else (y[:2], x[:2])
        self.weight = (outs * w[0], w[1], w[0]) if forward else (outs * w[0], w[0], w[1])
        self.volume = three_axes(geometry, strides)
        self.axes = [_Gather.of(axis, forward) for axis in self.volume]
        self.points = self.batch * prod(axis.points for axis in self.axes)
        self.phases = prod(axis.phases for axis in self.axes)

    def fields(self) -> Fields:
        sizes, axes = (self.batch, self.channels, self.outs), (field for axis in self.axes for field in axis.fields())
        return *sizes, *self.source, *self.target, *self.weight, *divisors(self.groups), *axes

    @property
    def is_channels_last(self) -> bool:
        steps = [abs(axis.source_stride) for axis in self.axes if axis.source_size > 1]
        return abs(self.source[1]) < min(steps, default=abs(self.source[0]) + 1)

    def reading(self, aligned: bool) -> int:
        """`aligned` says whether the source's first element can start a vector."""
        inner = self.axes[2]
        sizes = self.batch, self.groups * self.channels, *(axis.source_size for axis in self.axes)
        strides = *self.source, *(axis.source_stride for axis in self.axes)
        uneven = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis] % 4]
        if self.is_channels_last:
            whole = uneven == [1] and strides[1] == 1 and self.channels % 4 == 0
            return _CHANNEL_QUADS if aligned and whole else _CHANNELS
        whole = uneven == [4] and inner.source_stride == 1 and inner.source_size % 4 == 0
        return _POINT_QUADS if aligned and whole and self.volume[2].is_pointwise else _POINTS


class _Plan(NamedTuple):
    launch: Launch
    pack: Launch | None = None
    packed_elements: int = 0


def _plan_strips(window: _Window) -> _Plan:
    outer, middle, inner = window.axes
    if abs(inner.tap_step) == 1 and inner.point_step <= 2:
        kernel, spacing = f"strip_{3 if inner.most_taps <= 3 else 7}_{inner.point_step}", inner.tap_step
    else:
        kernel, spacing = "strip_1_1", inner.point_step
    channels, strips = window.groups * window.outs, ceil_div(inner.points, 4)
    order = (channels, 1) if window.is_channels_last else (1, channels)
    threads = window.batch * channels * window.phases * outer.points * middle.points * strips
    return _Plan(
        over_threads("depthwise", kernel, threads, *window.fields(), *divisors(strips, window.outs, *order), spacing)
    )


@lru_cache(maxsize=1024)
def plan(
    forward: bool,
    geometry: Geometry,
    strides: OperandStrides,
    itemsize: int,
    aligned: bool,
    multiprocessors: int,
    forced: str | None,
) -> _Plan:
    window = _Window(forward, geometry, strides)
    narrow = window.outs <= _MOST_DIRECT_OUTS
    if window.channels == 1 and (forced == "depthwise" or (narrow and forced is None)):
        return _plan_strips(window)

    taps, channels, pitch = prod(geometry.kernel), round_up(window.channels, 4), round_up(window.outs, 8)
    shared, packed = (*window.fields(), taps, pitch, *divisors(channels)), window.groups * taps * channels * pitch
    pack = over_threads("conv", "pack_weights", packed // 4, *shared, *divisors(pitch // 8))
    products = window.groups * window.phases
    fits = all(axis.fits_a_tile for axis in window.volume) and max(taps * channels, pitch) < LARGEST_COORDINATE
    if not fits or forced == "direct" or (narrow and forced is None):
        quads = ceil_div(window.outs, 4)
        threads = round_up(window.points, 32) * quads * products
        return _Plan(over_threads("conv", "product_direct", threads, *shared, *divisors(quads), 0), pack, packed)

    depth = channels * prod(axis.most_taps for axis in window.axes)
    tile = choose_tile(itemsize, window.points, window.outs, depth, products, multiprocessors, forced)
    columns = ceil_div(window.outs, tile.columns)
    blocks, fixed = (
        ceil_div(window.points, tile.rows) * columns * products,
        words(*shared, *divisors(columns), window.reading(aligned)),
    )
    return _Plan(Launch("conv", f"product_{tile.name}", blocks, tile.threads, fixed), pack, packed)


def convolve(
    queue: Queue, forward: bool, x: Operand, w: Operand, y: Operand, bias: Operand | None, geometry: Geometry
) -> None:
    dtype, strides, (target, source) = x.dtype, (x.strides, w.strides, y.strides), (y, x) if forward else (x, y)
    launch, pack, elements = plan(
        forward,
        geometry,
        strides,
        dtype.itemsize,
        source.address % _VECTOR_BYTES == 0,
        queue.context.multiprocessors,
        queue.budget.kernel,
    )
    extra = (0, 0) if bias is None else (bias.address, bias.strides[0])
    operands = _OPERANDS.pack(target.address, source.address, w.address, *extra)
    if pack is not None:
        packed = queue.pool.allocate(elements * dtype.itemsize)
        operands = _ADDRESS.pack(packed.address) + operands
        queue.run(pack, dtype, operands)
    queue.run(launch, dtype, operands)

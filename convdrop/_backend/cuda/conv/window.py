"""The forward convolution and the input gradient as one gather. See gpu/conv/window.cu."""

from math import gcd, prod
from typing import NamedTuple

from convdrop._backend.cuda.common.strided import divisors
from convdrop._backend.cuda.conv.problem import LeadingStrides, OperandStrides, SpatialAxis, three_axes
from convdrop._backend.cuda.launch import Fields
from convdrop._core.counts import ceil_div
from convdrop._core.geometry import Geometry
from convdrop._core.layout import Shape, Strides

CHANNEL_AXIS = 1
_POINTS, _CHANNELS, _CHANNEL_QUADS, _POINT_QUADS = range(4)


class GatherAxis(NamedTuple):
    """The `GatherAxis` of gpu/conv/window.cu."""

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
    def of(axis: SpatialAxis, forward: bool) -> "GatherAxis":
        if forward:
            sides = axis.inputs, axis.outputs, axis.x_stride, axis.y_stride, axis.w_stride
            return GatherAxis(*sides, axis.stride, axis.dilation, -axis.padding, axis.dilation, axis.kernel, 1)
        sides = axis.outputs, axis.inputs, axis.y_stride, axis.x_stride, axis.w_stride
        tap_step = -axis.dilation // gcd(axis.stride, axis.dilation)
        return GatherAxis(*sides, 1, tap_step, axis.padding, axis.dilation, axis.kernel, axis.stride)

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
        sides = self.source_size, self.target_size, self.source_stride, self.target_stride, self.weight_stride
        steps = self.point_step, self.tap_step, self.shift, self.dilation
        return *sides, *steps, inverse, *divmod(self.kernel, self.tap_period), *counts


class WeightStrides(NamedTuple):
    group: int
    channel: int  # the source's
    out_channel: int  # the target's


class GatherWindow:
    """The `GatherWindow` of gpu/conv/window.cu. `channels` and `out_channels` are those of one group."""

    def __init__(self, forward: bool, geometry: Geometry, strides: OperandStrides) -> None:
        self.batch, self.groups = geometry.batch, geometry.groups
        in_channels, out_channels = geometry.in_channels // self.groups, geometry.out_channels // self.groups
        x, y, (by_out, by_in, *_) = LeadingStrides.of(strides.x), LeadingStrides.of(strides.y), strides.w
        if forward:
            self.channels, self.out_channels, self.source, self.target = in_channels, out_channels, x, y
            self.weight = WeightStrides(out_channels * by_out, by_in, by_out)
        else:
            self.channels, self.out_channels, self.source, self.target = out_channels, in_channels, y, x
            self.weight = WeightStrides(out_channels * by_out, by_out, by_in)
        self.spatial = three_axes(geometry, strides)
        self.axes = [GatherAxis.of(axis, forward) for axis in self.spatial]
        self.points = self.batch * prod(axis.points for axis in self.axes)
        self.phases = prod(axis.phases for axis in self.axes)

    def fields(self) -> Fields:
        sizes = self.batch, self.channels, self.out_channels
        axes = [field for axis in self.axes for field in axis.fields()]
        return *sizes, *self.source, *self.target, *self.weight, *divisors(self.groups), *axes

    @property
    def fits_a_tile(self) -> bool:
        return all(axis.fits_a_tile for axis in self.spatial)

    @property
    def is_channels_last(self) -> bool:
        steps = [abs(axis.source_stride) for axis in self.axes if axis.source_size > 1]
        return abs(self.source.channel) < min(steps, default=abs(self.source.batch) + 1)

    def load_order(self, aligned: bool) -> int:
        """The `LoadOrder` of gpu/conv/panels.cu. `aligned` says whether the source can start a vector."""
        inner = self.axes[-1]
        sizes = self.batch, self.groups * self.channels, *(axis.source_size for axis in self.axes)
        strides = *self.source, *(axis.source_stride for axis in self.axes)
        if self.is_channels_last:
            whole = has_quads_along(CHANNEL_AXIS, sizes, strides) and self.channels % 4 == 0
            return _CHANNEL_QUADS if aligned and whole else _CHANNELS
        whole = has_quads_along(len(sizes) - 1, sizes, strides) and inner.source_size % 4 == 0
        return _POINT_QUADS if aligned and whole and self.spatial[-1].is_pointwise else _POINTS


def has_quads_along(axis: int, shape: Shape, strides: Strides) -> bool:
    """Whether this axis runs along memory, and a step on any other is whole quads, and so keeps the alignment."""
    uneven = [each for each, size in enumerate(shape) if size > 1 and strides[each] % 4]
    return uneven == [axis] and strides[axis] == 1

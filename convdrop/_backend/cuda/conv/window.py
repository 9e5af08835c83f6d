"""The forward convolution and the input gradient as one gather. See gpu/conv/window.cu."""

from math import gcd, prod
from typing import NamedTuple

from convdrop._backend.cuda.common.sizes import ceil_div
from convdrop._backend.cuda.common.strided import divisors
from convdrop._backend.cuda.conv.problem import OperandStrides, SpatialAxis, three_axes
from convdrop._backend.cuda.launch import Fields
from convdrop._core.geometry import Geometry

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
        return *self[:9], inverse, *divmod(self.kernel, self.tap_period), *counts


class GatherWindow:
    """The `GatherWindow` of gpu/conv/window.cu."""

    def __init__(self, forward: bool, geometry: Geometry, strides: OperandStrides) -> None:
        (x, w, y), self.batch, self.groups = strides, geometry.batch, geometry.groups
        in_channels, out_channels = geometry.in_channels // self.groups, geometry.out_channels // self.groups
        self.channels, self.out_channels = (in_channels, out_channels) if forward else (out_channels, in_channels)
        self.source, self.target = (x[:2], y[:2]) if forward else (y[:2], x[:2])
        self.weight = (out_channels * w[0], w[1], w[0]) if forward else (out_channels * w[0], w[0], w[1])
        self.volume = three_axes(geometry, strides)
        self.axes = [GatherAxis.of(axis, forward) for axis in self.volume]
        self.points = self.batch * prod(axis.points for axis in self.axes)
        self.phases = prod(axis.phases for axis in self.axes)

    def fields(self) -> Fields:
        sizes, axes = (
            (self.batch, self.channels, self.out_channels),
            (field for axis in self.axes for field in axis.fields()),
        )
        return *sizes, *self.source, *self.target, *self.weight, *divisors(self.groups), *axes

    @property
    def is_channels_last(self) -> bool:
        steps = [abs(axis.source_stride) for axis in self.axes if axis.source_size > 1]
        return abs(self.source[1]) < min(steps, default=abs(self.source[0]) + 1)

    def load_order(self, aligned: bool) -> int:
        """The `LoadOrder` of gpu/conv/panels.cu. `aligned` says whether the source can start a vector."""
        inner = self.axes[2]
        sizes = self.batch, self.groups * self.channels, *(axis.source_size for axis in self.axes)
        strides = *self.source, *(axis.source_stride for axis in self.axes)
        uneven = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis] % 4]
        if self.is_channels_last:
            whole = uneven == [1] and strides[1] == 1 and self.channels % 4 == 0
            return _CHANNEL_QUADS if aligned and whole else _CHANNELS
        whole = uneven == [4] and inner.source_stride == 1 and inner.source_size % 4 == 0
        return _POINT_QUADS if aligned and whole and self.volume[2].is_pointwise else _POINTS

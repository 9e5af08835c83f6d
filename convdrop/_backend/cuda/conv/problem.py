"""A convolution's strides and spatial axes, as the kernels take them: always three axes."""

from typing import NamedTuple

from convdrop._backend.cuda.conv.micro_kernel import LARGEST_COORDINATE
from convdrop._core.geometry import Geometry
from convdrop._core.layout import Strides


class OperandStrides(NamedTuple):
    """Of the forward convolution's input, weight and output."""

    x: Strides
    w: Strides
    y: Strides


class LeadingStrides(NamedTuple):
    batch: int
    channel: int

    @staticmethod
    def of(strides: Strides) -> "LeadingStrides":
        return LeadingStrides(*strides[:2])


class SpatialAxis(NamedTuple):
    inputs: int = 1
    outputs: int = 1
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    x_stride: int = 0
    w_stride: int = 0
    y_stride: int = 0

    @property
    def is_pointwise(self) -> bool:
        return self.kernel == self.stride == 1 and self.padding == 0 and self.inputs == self.outputs

    @property
    def reach(self) -> int:
        """From an output's first tap to its last."""
        return (self.kernel - 1) * self.dilation

    @property
    def padded(self) -> int:
        """The length of the padded input that the kernel reaches."""
        return (self.outputs - 1) * self.stride + self.reach + 1

    @property
    def fits_a_tile(self) -> bool:
        return self.inputs + self.padding + self.padded + self.stride + self.dilation < LARGEST_COORDINATE


def three_axes(geometry: Geometry, strides: OperandStrides) -> list[SpatialAxis]:
    """Pointwise axes that lie end to end become one, whose rows are more often whole quads."""
    axes: list[SpatialAxis] = []
    sizes = geometry.input_size, geometry.output_size, geometry.kernel
    steps = geometry.stride, geometry.padding, geometry.dilation
    for values in zip(*sizes, *steps, *(each[2:] for each in strides), strict=True):
        axis = SpatialAxis(*values)
        ends = axis.inputs * axis.x_stride, axis.outputs * axis.y_stride
        if axes and axis.is_pointwise and axes[-1].is_pointwise and ends == (axes[-1].x_stride, axes[-1].y_stride):
            size = axes.pop().inputs * axis.inputs
            axis = axis._replace(inputs=size, outputs=size)
        axes.append(axis)
    return [SpatialAxis()] * (3 - len(axes)) + axes

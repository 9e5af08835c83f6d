"""What the planners of the weight gradient's kernels share. See gpu/conv/chunks.cu."""

from math import prod

from convdrop._backend.cuda.common.strided import divisors
from convdrop._backend.cuda.constants import constant
from convdrop._backend.cuda.conv.problem import LeadingStrides, OperandStrides, three_axes
from convdrop._backend.cuda.launch import Fields
from convdrop._core.counts import ceil_div
from convdrop._core.geometry import Geometry

CHUNK = constant("contract.h", "kWeightGradChunk")  # positions


class WeightGradProblem:
    """The `WeightGradProblem` of gpu/conv/chunks.cu."""

    def __init__(self, geometry: Geometry, strides: OperandStrides) -> None:
        self.groups, self.out_channels = geometry.groups, geometry.out_channels // geometry.groups
        self.channels, self.taps = geometry.in_channels // geometry.groups, prod(geometry.kernel)
        self.positions, self.axes = geometry.batch * prod(geometry.output_size), three_axes(geometry, strides)
        self.x, self.y = LeadingStrides.of(strides.x), LeadingStrides.of(strides.y)
        self.chunks = ceil_div(self.positions, CHUNK)

    def fields(self, pitch: int) -> Fields:
        """`pitch` is the channels of one tap in the partial sums."""
        sizes = self.positions, self.groups, self.channels, self.out_channels, self.taps
        fields = [*sizes, *self.x, *self.y, *divisors(pitch)]
        for axis in self.axes:
            fields += axis.inputs, axis.x_stride, axis.y_stride, axis.stride, axis.padding, axis.dilation
            fields += divisors(axis.outputs, axis.kernel, axis.padded)
        return tuple(fields)

    def span(self, positions: int) -> int:
        """The most of the padded input, taken as one line, that so many consecutive positions read."""
        span, step, inner_positions, covered = 1, 1, 1, 0
        for axis in reversed(self.axes):
            # Each move along this axis also skips what the inner axes left over.
            span += axis.reach * step + ceil_div(positions - 1, inner_positions) * max(axis.stride * step - covered, 0)
            covered, inner_positions = axis.outputs * axis.stride * step, inner_positions * axis.outputs
            step *= axis.padded
        return span + ceil_div(positions - 1, inner_positions) * max(step - covered, 0)

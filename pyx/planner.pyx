"""From a geometry and its operands' strides to a plan that can be run many times."""

from convdrop._native import conv, depthwise, weight_grad
from convdrop._native.layouts import Axis, Problem
from convdrop._native.tiling import Budget, GatherChoice, WeightGradChoice, choose

__all__ = ["Budget", "plan"]


def plan(primitive, geometry, x, w, y, itemsize, threads, budget, may_skip):
    """`x`, `w` and `y` are the strides, in elements, of the arrays shaped like the forward pass's input, weight and output."""
    x, w, y = [[stride * itemsize for stride in strides] for strides in (x, w, y)]
    groups = geometry.groups
    channels, outs = geometry.in_channels // groups, geometry.out_channels // groups
    sizes, source_sizes, weight = geometry.output_size, geometry.input_size, (outs * w[0], w[0], w[1])
    transposed = primitive == "input_grad"
    if transposed:
        x, y, channels, outs, sizes, source_sizes = y, x, outs, channels, source_sizes, sizes
        weight = weight[0], weight[2], weight[1]
    axes = [Axis(geometry.batch, geometry.batch, 1, 1, 1, 0, False, (x[0], y[0], 0))]
    for size, source_size, taps, stride, dilation, padding, strides in zip(
        sizes, source_sizes, geometry.kernel, geometry.stride, geometry.dilation, geometry.padding, zip(x[2:], y[2:], w[2:])
    ):
        axes.append(Axis(size, source_size, taps, stride, dilation if taps > 1 else 1, padding, transposed, strides))
    source = channels * x[1], x[1]
    problem = Problem(axes, groups, channels, outs, (source, (outs * y[1], y[1]), weight), itemsize)
    if primitive == "weight_grad":
        return weight_grad.Plan(choose(WeightGradChoice, problem, threads, budget, may_skip), itemsize)
    if budget.stencils and depthwise.fits(problem):
        return depthwise.Plan(problem)

    def gather(problem):
        return conv.Plan(choose(GatherChoice, problem, threads, budget, may_skip), itemsize)

    row = axes[-1]
    if groups == outs == row.dilation == 1 < row.phases <= row.size // 2 and row.taps % row.phases == 0:
        return PhasesAsChannels(axes, lambda axes, outs, out, tap: gather(Problem(axes, 1, channels, outs, (source, (0, out), (0, tap, weight[2])), itemsize)))
    return gather(problem)


class PhasesAsChannels:
    """A transposed convolution to one channel, whose stride divides its kernel: audio, mostly.

    One output channel would use each loaded value once. But all the phases of a step read the same
    inputs, so they can be output channels instead. The outputs before the first whole step, and
    those after the last, are convolved as usual.
    """

    def __init__(self, axes, gather):
        *outer, row = axes
        stride, (source_bytes, out_bytes, tap_bytes) = row.phases, row.strides
        start = -row.padding % stride
        steps = (row.size - start) // stride
        strides = source_bytes, out_bytes * stride, tap_bytes * stride
        whole = Axis(steps, row.source_size, row.taps // stride, 1, 1, (row.padding + start) // stride, True, strides)
        self.parts = [(start * out_bytes, gather([*outer, whole], stride, out_bytes, tap_bytes))]
        for first, end in ((0, start), (start + steps * stride, row.size)):
            if first < end:
                ragged = Axis(end - first, row.source_size, row.taps, stride, 1, row.padding + first, True, row.strides)
                self.parts.append((first * out_bytes, gather([*outer, ragged], 1, 0, 0)))
        self.workspace = max([part.workspace for _, part in self.parts])

    def run(self, out, source, weight, bias=0, bias_stride=0):
        return all([part.run(out + offset, source, weight, bias, 0) for offset, part in self.parts])

"""From a geometry and its operands' strides to a plan that can be run many times."""

from convdrop._native import conv, depthwise, pixels, rolling, weight_grad
from convdrop._native.conv_tiling import GatherChoice
from convdrop._native.layouts import GROUP_LANES, Axis, Problem
from convdrop._native.tiling import Budget, choose
from convdrop._native.weight_grad_tiling import WeightGradChoice

__all__ = ["Budget", "plan"]


def plan(primitive, geometry, x, w, y, itemsize, threads, budget, may_skip):
    """`x`, `w` and `y` are the strides, in elements, of the arrays shaped like the forward pass's input, weight and output."""
    problem = describe(geometry, primitive == "input_grad", *[[stride * itemsize for stride in each] for each in (x, w, y)], itemsize)

    def gather(problem):
        return conv.Plan(choose(GatherChoice, problem, threads, budget, may_skip), itemsize)

    def reduce(problem):
        if budget.stencils and (flat := outs_as_groups(problem)):
            return weight_grad.Plan(WeightGradChoice(flat, GROUP_LANES, budget, False, True).tiling(threads), itemsize)
        return weight_grad.Plan(choose(WeightGradChoice, problem, threads, budget, may_skip), itemsize)

    if primitive == "weight_grad":
        return Swapped(problem, reduce) if Swapped.fits(problem) else reduce(problem)
    if budget.stencils and depthwise.fits(problem):
        return depthwise.Plan(problem)
    if budget.stencils and may_skip and pixels.fits(problem):
        return pixels.Plan(problem)
    if budget.stencils and may_skip and rolling.fits(problem, budget):
        return rolling.Plan(problem, budget)
    return PhasesAsChannels(problem, gather) if PhasesAsChannels.fits(problem) else gather(problem)


def describe(geometry, transposed, x, w, y, itemsize):
    groups = geometry.groups
    channels, outs = geometry.in_channels // groups, geometry.out_channels // groups
    sizes, source_sizes, weight = geometry.output_size, geometry.input_size, (outs * w[0], w[0], w[1])
    if transposed:
        x, y, channels, outs, sizes, source_sizes = y, x, outs, channels, source_sizes, sizes
        weight = weight[0], weight[2], weight[1]
    axes = [Axis.plain(geometry.batch, (x[0], y[0], 0))]
    for size, source_size, taps, stride, dilation, padding, strides in zip(
        sizes, source_sizes, geometry.kernel, geometry.stride, geometry.dilation, geometry.padding, zip(x[2:], y[2:], w[2:])
    ):
        if taps == 1 and padding == 0 and not transposed:
            # Only every stride-th position is read, and that is a view.
            axes.append(Axis.plain(size, (strides[0] * stride if size > 1 else 0, strides[1], 0)))
        else:
            axes.append(Axis(size, source_size, taps, stride, dilation if taps > 1 else 1, padding, transposed, strides))
    return Problem(axes, groups, channels, outs, ((channels * x[1], x[1]), (outs * y[1], y[1]), weight), itemsize)


def outs_as_groups(problem):
    """A weight gradient as kernels/pixel_sums.h sees it, or None if that does not take it."""
    size, outs, width = problem.itemsize, problem.groups * problem.outs, problem.axes[3]
    weight_group, weight_out, weight_channel = problem.arrays[2]
    strides = problem.channel_strides()
    if (
        problem.has_pixel_kernel() and width.stride <= 2 and 2 * problem.outs <= problem.vector and outs % problem.vector == 0
        and weight_group == problem.outs * weight_out and (strides == [size, size] or None not in strides and suits_rings(problem))
    ):
        arrays = (strides[0], 0), (strides[1], 0), (weight_out, 0, weight_channel)
        return Problem(problem.axes, outs, problem.channels, 1, arrays, size)


def suits_rings(problem):
    """Whether to turn the planes as in kernels/stencil_sums.h. A ring must hold all the rows that the kernel meets."""
    height, width = problem.axes[2:]
    return (
        problem.has_dense_planes() and height.dilation == 1 and problem.vector * problem.row_bytes() * height.taps <= 3 << 20
        # The micro-kernel is faster on wide rows of a large kernel, and on groups unless the vectors are wide.
        and (width.taps == 3 or width.size <= 32) and (problem.outs == 1 or problem.vector * problem.itemsize == 64)
    )


class Swapped:
    """A 1x1 weight gradient with its activations exchanged. They play the same part in the sum, but not in the kernel.

    The wider one should take the cheaper way in: none at all for a planar source, and no transpose
    for a channels-last gradient.
    """

    @staticmethod
    def fits(problem):
        planar = problem.is_planar(problem.position_strides, problem.outs)
        narrower, wider = (problem.channels, problem.outs) if planar else (problem.outs, problem.channels)
        return narrower < wider and all([axis.pointwise for axis in problem.axes])

    def __init__(self, problem, reduce):
        axes = [Axis.plain(axis.size, (axis.strides[1], axis.strides[0], 0)) for axis in problem.axes]
        source, gradient, (group, out, channel) = problem.arrays
        arrays = gradient, source, (group, channel, out)
        self.plan = reduce(Problem(axes, problem.groups, problem.outs, problem.channels, arrays, problem.itemsize))
        self.workspace = self.plan.workspace

    def run(self, out, source, gradient):
        return self.plan.run(out, gradient, source)


class PhasesAsChannels:
    """A transposed convolution to one channel, whose stride divides its kernel: audio, mostly.

    One output channel would use each loaded value once. But all the phases of a step read the same
    inputs, so they can be output channels instead. The outputs before the first whole step, and
    those after the last, are convolved as usual.
    """

    @staticmethod
    def fits(problem):
        row = problem.axes[3]
        return problem.groups == problem.outs == row.dilation == 1 < row.phases <= row.size // 2 and row.taps % row.phases == 0

    def __init__(self, problem, gather):
        *outer, row = problem.axes
        source, _, (_, _, weight_channel) = problem.arrays
        stride, (source_bytes, out_bytes, tap_bytes) = row.phases, row.strides

        def part(first, axis, outs):
            arrays = source, (0, out_bytes), (0, tap_bytes, weight_channel)
            return first * out_bytes, gather(Problem([*outer, axis], 1, problem.channels, outs, arrays, problem.itemsize))

        start = -row.padding % stride
        steps, strides = (row.size - start) // stride, (source_bytes, out_bytes * stride, tap_bytes * stride)
        whole = Axis(steps, row.source_size, row.taps // stride, 1, 1, (row.padding + start) // stride, True, strides)
        self.parts = [part(start, whole, stride)]
        for first, end in ((0, start), (start + steps * stride, row.size)):
            if first < end:
                ragged = Axis(end - first, row.source_size, row.taps, stride, 1, row.padding + first, True, row.strides)
                self.parts.append(part(first, ragged, 1))
        self.workspace = max([plan.workspace for _, plan in self.parts])

    def run(self, out, source, weight, bias=0, bias_stride=0):
        return all([plan.run(out + offset, source, weight, bias, 0) for offset, plan in self.parts])

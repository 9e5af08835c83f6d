"""From a geometry and its operands' strides to a plan that can be run many times."""

from convdrop._native import conv, weight_grad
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
    problem = Problem(axes, groups, channels, outs, ((channels * x[1], x[1]), (outs * y[1], y[1]), weight), itemsize)
    if primitive == "weight_grad":
        return weight_grad.Plan(choose(WeightGradChoice, problem, threads, budget, may_skip), itemsize)
    return conv.Plan(choose(GatherChoice, problem, threads, budget, may_skip), itemsize)

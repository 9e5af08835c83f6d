"""Moments, and normalisation by them. In every rule, `c` is the cotangent."""

from collections.abc import Sequence
from math import prod

from convdrop._array import elementwise
from convdrop._graph.record import record_jointly
from convdrop._graph.variable import V
from convdrop._layout import Shape
from convdrop._ops.arithmetic import add, div, mul, neg, rsqrt
from convdrop._ops.operator import Operator
from convdrop._ops.views import sum_axes, sum_to

centered_square: Operator = Operator(
    "centered_square",
    x=lambda c, x, mean: mul(_centered_product(c, x, mean), 2),
    mean=lambda c, x, mean: mul(_centered_product(c, x, mean), -2),
)
_centered_product: Operator = Operator(
    "centered_product",
    a=lambda c, x, mean: _centered_product(c, x, mean),
    x=lambda c, a: mul(c, a),
    mean=lambda c, a: neg(mul(c, a)),
)
# (x - mean) * scale + shift
normalize: Operator = Operator(
    "normalize",
    x=lambda c, scale: mul(c, scale),
    mean=lambda c, scale: neg(mul(c, scale)),
    scale=lambda c, x, mean: _centered_product(c, x, mean),
    shift=lambda c: c,
)
# a * scale + (x - mean) * slope + shift
_normalize_backward: Operator = Operator(
    "normalize_backward",
    a=lambda c, scale: mul(c, scale),
    scale=lambda c, a: mul(c, a),
    x=lambda c, slope: mul(c, slope),
    mean=lambda c, slope: neg(mul(c, slope)),
    slope=lambda c, x, mean: _centered_product(c, x, mean),
    shift=lambda c: c,
)


def count_of(x: V, axes: Shape) -> int:
    return prod([x._array.shape[axis] for axis in axes])


def moments(x: V, axes: Shape) -> tuple[V, V]:
    """The mean, and the sum of squares about it. Both have size 1 on `axes`."""
    mean = div(sum_axes(x, axes, True), count_of(x, axes))
    return mean, centered_square.summed(axes, x, mean)


def standardize(x: V, axes: Shape, weight: V | None, bias: V | None, eps: float) -> tuple[V, V, V]:
    """`x` normalised by its own `moments` over `axes`, then those. `weight` and `bias` have as many axes as `x`.

    One rule covers the paths through the moments too, in three passes over `x`. They are saved with their
    history, which gives the higher derivatives.
    """
    count, (mean, squares) = count_of(x, axes), moments(x, axes)
    inverse = rsqrt(add(div(squares, count), eps))
    scale = inverse if weight is None else mul(inverse, weight)
    out = elementwise("normalize", x._array, mean._array, scale._array, 0 if bias is None else bias._array)
    affine = next((each._array.shape for each in (weight, bias) if each is not None), mean._array.shape)
    uniform = tuple([axis for axis in axes if affine[axis] == 1])

    def rule(c: V, wanted: Sequence[bool], x: V, mean: V, inverse: V, scale: V) -> list[V | None]:
        plain, centered = sum_axes(c, uniform, True), _centered_product.summed(uniform, c, x, mean)
        by_input = None
        if wanted[0]:
            shift, slope = (div(sum_to(mul(total, scale), mean._array.shape), -count) for total in (plain, centered))
            by_input = _normalize_backward(c, scale, x, mean, mul(slope, mul(inverse, inverse)), shift)
        by_weight = sum_to(mul(centered, inverse), affine) if wanted[1] else None
        return [by_input, by_weight, sum_to(plain, affine) if wanted[2] else None]

    operands = {"input": x, "weight": weight, "bias": bias}
    return record_jointly("normalization", out, operands, rule, x, mean, inverse, scale), mean, squares

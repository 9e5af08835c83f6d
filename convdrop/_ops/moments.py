"""Means, variances and norms, of each row that some axes span. In every rule, `c` is the cotangent.

Where a row's squares would overflow or underflow, its elements are first multiplied by a power of two, `rescale`. It is
1 in every other row, and a constant to the derivatives. See include/moments.h.
"""

from math import nan, prod
from typing import Literal

from convdrop._array import Array, summed
from convdrop._core.layout import Shape
from convdrop._graph.mode import state
from convdrop._graph.record import record, zero_gradient
from convdrop._graph.variable import V
from convdrop._ops.arithmetic import add, compare, div, mul, neg, where, whole_power
from convdrop._ops.operator import Operator, evaluated
from convdrop._ops.views import expand, reshape

# a * (x - mean) * rescale
centered_product: Operator = Operator(
    "centered_product",
    a=lambda c, x, mean, rescale: centered_product(c, x, mean, rescale),
    x=lambda c, a, rescale: rescaled_product(c, a, rescale),
    mean=lambda c, a, rescale: neg(rescaled_product(c, a, rescale)),
    rescale=None,
)


def rescaled_product(a: V, b: V, rescale: V | float) -> V:
    """`a * (b * rescale)` as one node. With two, the gradients of `b` would be added in another order."""
    return centered_product(a, b, 0, rescale)


# To the rules below, a sum of rescaled squares stands for `rescale` times the true sum, although its value has that
# factor twice. No rule reads the value, and the cotangent then stays in range.
_centered_squares = Operator(
    "centered_square",
    x=lambda c, x, mean, rescale: mul(centered_product(c, x, mean, rescale), 2),
    mean=lambda c, x, mean, rescale: mul(centered_product(c, x, mean, rescale), -2),
    rescale=None,
)
_products = Operator(
    "mul",
    a=lambda c, b, rescale: rescaled_product(c, b, rescale),
    b=lambda c, a, rescale: rescaled_product(c, a, rescale),
    rescale=None,
)


def _squares_gradient(c: V, input: V, twice: V | float) -> V:
    if state.recording or not isinstance(twice, int):
        return mul(c, mul(twice, input))
    return evaluated("centered_product", c, input, 0, twice)


_squares = Operator("pow", input=_squares_gradient, twice=None)

_root: Operator = Operator(
    "unscaled_root",
    squares=lambda c, result, rescale: div(c, add(mul(result, rescale), mul(result, rescale))),
    rescale=None,
)
# 1 / sqrt(squares / count + eps * rescale^2), which is the true inverse over `rescale`
inverse_deviation: Operator = Operator(
    "inverse_deviation",
    squares=lambda c, result, count, rescale: mul(div(mul(mul(c, -0.5), whole_power(result, 3)), count), rescale),
    count=None,
    eps=None,
    rescale=None,
)
_unscaled_mean: Operator = Operator("unscaled_mean", squares=lambda c, count: div(c, count), count=None, rescale=None)

_rescaled_abs: Operator = Operator(
    "rescaled_abs", a=lambda c, a, rescale: mul(c, _rescaled_sign(a, rescale)), rescale=None
)
_rescaled_sign: Operator = Operator("rescaled_sign", a=zero_gradient, rescale=None)

_Rescaling = Literal["rescale_squares", "rescale_cubes", "rescale_powers"]


def count_of(x: V, axes: Shape) -> int:
    return prod([x._array.shape[axis] for axis in axes])


def mean(x: V, axes: Shape, keep: bool = True) -> V:
    out, source, count = summed("mean", axes, x._array), x._array.shape, count_of(x, axes)
    kept = out.shape
    if not count:
        out.fill(nan)
    if not keep:
        out = out.squeezed(axes)
    return record("mean", out, ("input", x, lambda c: expand(reshape(div(c, count), kept), source)))


def _measure(term: _Rescaling, x: V, center: V | None, axes: Shape, number: float) -> tuple[Array, V]:
    """The sum of the rescaled squares, and `rescale`. Both have size 1 on `axes`."""
    array = x._array
    if center is None:
        squares = summed("mul", axes, array, array)
    else:
        squares = summed("centered_square", axes, array, center._array)
    rescale = Array.empty(array.storage.backend, array.dtype, squares.shape, squares.strides)
    if array.size:
        operands = array, 0 if center is None else center._array, squares, number
        array.storage.backend.sum(term, rescale, array.shape, operands)  # type: ignore[arg-type]
    else:
        rescale.fill(1)
    return squares, x._of(rescale)


def moments(x: V, axes: Shape, eps: float) -> tuple[V, V, V]:
    """The mean, the sum of the rescaled squares about it, and `rescale`, for `inverse_deviation`."""
    center = mean(x, axes)
    squares, rescale = _measure("rescale_cubes", x, center, axes, eps)
    return center, _centered_squares.record(squares, (x, center, rescale), x._array.shape), rescale


def variance(x: V, axes: Shape, freedom: float) -> V:
    center = mean(x, axes)
    squares, rescale = _measure("rescale_squares", x, center, axes, 0)
    # The gradient squares nothing, so it needs no scale.
    return _unscaled_mean(_centered_squares.record(squares, (x, center, 1), x._array.shape), freedom, rescale)


def mean_square(x: V) -> V:
    """The mean of the squares of all the elements."""
    shape = x._array.shape
    squares, rescale = _measure("rescale_squares", x, None, tuple(range(len(shape))), 0)
    total = _squares.record(squares.view((), ()), (x, 2), shape)
    return _unscaled_mean(total, prod(shape), x._of(rescale._array.view((), ())))


def _length(squares: V, rescale: V) -> V:
    """Its derivatives at 0 are 0, as a norm's are."""
    zero = compare("eq", squares, 0)
    return where(zero, 0, _root(where(zero, 1, squares), rescale))


def deviation(x: V, axes: Shape, freedom: float) -> V:
    center = mean(x, axes)
    squares, rescale = _measure("rescale_squares", x, center, axes, 0)
    return _length(div(_centered_squares.record(squares, (x, center, rescale), x._array.shape), freedom), rescale)


def euclidean_norm(x: V, axes: Shape) -> tuple[V, V]:
    """The 2-norm, and the `rescale` of its rows."""
    squares, rescale = _measure("rescale_squares", x, None, axes, 0)
    return _length(_products.record(squares, (x, x, rescale), x._array.shape), rescale), rescale


def over_root_mean_square(x: V, axes: Shape, eps: float) -> V:
    squares, rescale = _measure("rescale_cubes", x, None, axes, eps)
    total = _squares.record(squares, (x, add(rescale, rescale)), x._array.shape)
    return rescaled_product(x, inverse_deviation(total, count_of(x, axes), eps, rescale), rescale)


def sizes_for_powers(x: V, axes: Shape, p: float) -> tuple[V, V]:
    """`|x| * rescale`, whose sums to the power `p` are in range, and `rescale`."""
    rescale = _measure("rescale_powers", x, None, axes, p)[1]
    return _rescaled_abs(x, rescale), rescale

"""Moments, and normalisation by them. In every rule, `c` is the cotangent."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from convdrop._array import Array
from convdrop._graph.mode import Recording, state
from convdrop._graph.record import record_jointly
from convdrop._graph.variable import V
from convdrop._layout import Shape
from convdrop._ops.arithmetic import add, div, mul, neg, rsqrt
from convdrop._ops.operator import Operator
from convdrop._ops.views import reshape, sum_axes, sum_to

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
_normalize: Operator = Operator(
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


def _scales(variance: V, weight: V | None, eps: float) -> tuple[V, V]:
    inverse = rsqrt(add(variance, eps))
    return inverse, inverse if weight is None else mul(inverse, weight)


def _shaped(x: V | None, shape: Shape) -> V | None:
    return None if x is None else reshape(x, shape)


def _array(x: V | None) -> Array | None:
    return None if x is None else x._array


def _apply(x: V, mean: V, variance: V, weight: V | None, bias: V | None, affine: Shape, eps: float) -> V:
    shift = _shaped(bias, affine)
    return _normalize(x, mean, _scales(variance, _shaped(weight, affine), eps)[1], 0 if shift is None else shift)


def channel_shape(x: V) -> Shape:
    return (1, x._array.shape[1]) + (1,) * (len(x._array.shape) - 2)


def normalize_channels(x: V, mean: V, variance: V, weight: V | None, bias: V | None, eps: float) -> V:
    """By the given moments. `x` is (N, C, ...), and the others are (C,)."""
    operands, array = (x, mean, variance, weight, bias), x._array
    if array.size and not (state.recording and any(each is not None and each._requires_grad for each in operands)):
        out, given, affine = array.empty_like(), (mean._array, variance._array), (_array(weight), _array(bias))
        if array.storage.backend.batch_norm(out, array, given, affine, eps, False):
            return x._of(out)
    shape = channel_shape(x)
    return _apply(x, reshape(mean, shape), reshape(variance, shape), weight, bias, shape, eps)


class _Standardization(NamedTuple):
    axes: Shape
    affine: Shape  # of the weight and bias, when they broadcast against the input
    by_channel: bool  # whether it is batch norm, which a backend may do at once
    eps: float
    given: Shape  # the shape in which the weight and bias were passed

    def forward(self, x: V, weight: V | None, bias: V | None) -> tuple[Array, Array, Array]:
        array, backend = x._array, x._array.storage.backend
        if self.by_channel:
            out, measured = array.empty_like(), [Array.empty(backend, array.dtype, array.shape[1:2]) for _ in range(2)]
            if backend.batch_norm(out, array, measured, (_array(weight), _array(bias)), self.eps, True):
                return out, measured[0], measured[1]
            del out
        with Recording(False):
            mean, squares = moments(x, self.axes)
            result = _apply(x, mean, div(squares, count_of(x, self.axes)), weight, bias, self.affine, self.eps)
        flat = (mean._array.size,)
        return result._array, mean._array.reshaped(flat), squares._array.reshaped(flat)

    def backward(self, c: V, wanted: Sequence[bool], x: V, weight: V | None, *measured: Array) -> list[V | None]:
        array, backend = x._array, x._array.storage.backend
        if state.recording:
            # Higher derivatives go through the moments, so they are measured again with their history.
            return self._gradients(c, wanted, x, weight, *moments(x, self.axes))
        if self.by_channel:
            found = [array.empty_like() if wanted[0] else None]
            found += [Array.empty(backend, array.dtype, self.given) if needed else None for needed in wanted[1:]]
            if backend.batch_norm_backward(found, c._array, array, measured, _array(weight), self.eps):
                return [None if each is None else x._of(each) for each in found]
            del found
        kept = tuple([1 if axis in self.axes else size for axis, size in enumerate(array.shape)])
        return self._gradients(c, wanted, x, weight, *[x._of(each.reshaped(kept)) for each in measured])

    def _gradients(self, c: V, wanted: Sequence[bool], x: V, weight: V | None, *measured: V) -> list[V | None]:
        """One rule covers the paths through the moments too, in three passes over `x`."""
        (mean, squares), count, affine = measured, count_of(x, self.axes), self.affine
        inverse, scale = _scales(div(squares, count), _shaped(weight, affine), self.eps)
        uniform = tuple([axis for axis in self.axes if affine[axis] == 1])
        plain, centered = sum_axes(c, uniform, True), _centered_product.summed(uniform, c, x, mean)
        by_input = None
        if wanted[0]:
            shift, slope = (div(sum_to(mul(total, scale), mean._array.shape), -count) for total in (plain, centered))
            by_input = _normalize_backward(c, scale, x, mean, mul(slope, mul(inverse, inverse)), shift)
        by_weight = sum_to(mul(centered, inverse), affine) if wanted[1] else None
        by_bias = sum_to(plain, affine) if wanted[2] else None
        return [by_input, _shaped(by_weight, self.given), _shaped(by_bias, self.given)]


def standardize(
    x: V, axes: Shape, weight: V | None, bias: V | None, affine: Shape, eps: float
) -> tuple[V, Array, Array]:
    """`x` normalised by its own `moments` over `axes`, then those as vectors.

    `weight` and `bias` have one shape, and are viewed as `affine` to broadcast against `x`.
    """
    given, shape = weight if bias is None else bias, x._array.shape
    if given is None:
        affine = tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
    by_channel = len(shape) > 2 and 0 not in shape and axes == (0, *range(2, len(shape))) and affine == channel_shape(x)
    plan = _Standardization(axes, affine, by_channel, eps, () if given is None else given._array.shape)
    out, mean, squares = plan.forward(x, weight, bias)
    operands = {"input": x, "weight": weight, "bias": bias}
    return record_jointly("normalization", out, operands, plan.backward, x, weight, mean, squares), mean, squares

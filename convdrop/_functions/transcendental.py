"""Transcendental functions that are made of the table's. Most are computed in float64, and rounded once."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from math import inf, nan, pi
from typing import TYPE_CHECKING, Any

from convdrop._array import elementwise
from convdrop._core.dtypes import float64
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import is_tensor, promoted
from convdrop._ops import activation, trigonometry
from convdrop._ops.arithmetic import LN2, TWO_BY_ROOT_PI, constant
from convdrop._ops.operator import Operator

if TYPE_CHECKING:
    from convdrop._tensor import Tensor

LN10, LOG10_OF_E = 2.302585092994046, 0.4342944819032518
LN_PI, HALF_LN_TWO_PI_LESS_HALF = 1.1447298858494002, 0.4189385332046728
# From here on, x^2 + 1 and x^2 - 1 round to x^2 in float64.
_HUGE = 2**30
_WINITZKI_A = 0.147
Function = Callable[..., "Tensor"]


def _floats(call: str, *operands: Any) -> list[Tensor]:
    dtype, values = promoted(call, *operands, floats=True)
    like = next(filter(is_tensor, values))
    return [each if is_tensor(each) else constant(each, like, dtype) for each in values]


def _in_float64(**rules: Callable[..., Any]) -> Callable[[Function], Function]:
    """The function sees no graph. The rules are those of an `Operator`."""

    def decorate(function: Function) -> Function:
        operator = Operator(function.__name__, **rules)

        @wraps(function)
        def rounded(*given: Any) -> Tensor:
            operands = _floats(operator.name, *given)
            values = function(*[each.detach().to(float64) for each in operands]).to(operands[0].dtype)
            return operator.record(values._array, operands)

        return rounded

    return decorate


def _with_sign(size: Tensor, x: Tensor) -> Tensor:
    return where(x < 0, -size, where(x == 0, x, size))


def sin(input: Tensor) -> Tensor:
    return trigonometry.sin(*_floats("sin", input))


def cos(input: Tensor) -> Tensor:
    return trigonometry.cos(*_floats("cos", input))


def atan2(input: Tensor, other: Tensor) -> Tensor:
    return trigonometry.atan2(*_floats("atan2", input, other))


@_in_float64(a=lambda c, result: c * (1 + result * result))
def tan(x: Tensor) -> Tensor:
    return sin(x) / cos(x)


def _cosine_from(sine: Tensor) -> Tensor:
    return ((1 - sine) * (1 + sine)).sqrt()


@_in_float64(a=lambda c, a: c / _cosine_from(a))
def asin(x: Tensor) -> Tensor:
    return atan2(x, _cosine_from(x))


@_in_float64(a=lambda c, a: -c / _cosine_from(a))
def acos(x: Tensor) -> Tensor:
    return atan2(_cosine_from(x), x)


@_in_float64(a=lambda c, a: c / (1 + a * a))
def atan(x: Tensor) -> Tensor:
    return atan2(x, constant(1, x))


def _one_minus_exp_neg(size: Tensor) -> Tensor:
    """`1 - exp(-size)`, without its cancellation near 0."""
    return -activation.elu(-size, 1)


@_in_float64(a=lambda c, result: c * (result + 1))
def expm1(x: Tensor) -> Tensor:
    return _with_sign(_one_minus_exp_neg(x.abs()) * x.clamp(min=0).exp(), x)


def _half_exp(size: Tensor) -> Tensor:
    """It stays finite a little beyond where `exp` overflows."""
    root = (size * 0.5).exp()
    return where(size < 700, size.exp() * 0.5, root * 0.5 * root)


@_in_float64(a=lambda c, a: c * cosh(a))
def sinh(x: Tensor) -> Tensor:
    return _with_sign(_one_minus_exp_neg(x.abs() * 2) * _half_exp(x.abs()), x)


@_in_float64(a=lambda c, a: c * sinh(a))
def cosh(x: Tensor) -> Tensor:
    half = _half_exp(x.abs())
    return half + 0.25 / half


@_in_float64(a=lambda c, a: c * (a * a + 1).rsqrt())
def asinh(x: Tensor) -> Tensor:
    size = x.abs()
    near = (size + size * size / (1 + (1 + size * size).sqrt())).log1p()
    return _with_sign(where(size < _HUGE, near, size.log() + LN2), x)


@_in_float64(a=lambda c, a: c * ((a - 1) * (a + 1)).rsqrt())
def acosh(x: Tensor) -> Tensor:
    excess = where(x < 1, nan, x - 1)
    return where(x < _HUGE, (excess + (excess * (x + 1)).sqrt()).log1p(), x.log() + LN2)


@_in_float64(a=lambda c, a: c / ((1 - a) * (1 + a)))
def atanh(x: Tensor) -> Tensor:
    return _with_sign((x.abs() * 2 / (1 - x.abs())).log1p() * 0.5, x)


@_in_float64(a=lambda c, a: c / (a * LN10))
def log10(x: Tensor) -> Tensor:
    value = x.log() * LOG10_OF_E
    # Programs count digits with it, so a power of ten must give a whole number.
    return where(10 ** value.round() == x, value.round(), value)


def exp2(input: Tensor) -> Tensor:
    return 2 ** _floats("exp2", input)[0]


def _hypot_gradient(c: Tensor, side: Tensor, length: Tensor) -> Tensor:
    return c * (side / where(length == 0, 1, length))


@_in_float64(a=lambda c, a, result: _hypot_gradient(c, a, result), b=lambda c, b, result: _hypot_gradient(c, b, result))
def hypot(x: Tensor, y: Tensor) -> Tensor:
    return x._of(elementwise("hypot", x._array, y._array))


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """Equal infinities are 0 apart."""
    return where((a == b) & ~a.isfinite(), 0, a - b)


@_in_float64(a=lambda c, a, b: c * _gap(a, b).sigmoid(), b=lambda c, a, b: c * _gap(b, a).sigmoid())
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    return x.maximum(y) + (-_gap(x, y).abs()).exp().log1p()


def xlogy(input: Tensor | float, other: Tensor | float) -> Tensor:
    """`input * log(other)`, which is 0 where `input` is, unless `other` is NaN."""
    x, y = _floats("xlogy", input, other)
    return x * where((x == 0) & (y <= 0) | (x == 0) & (y == inf), 1, y).log()


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    (x,) = _floats("logit", input)
    if eps is None:
        return _logit(x)
    # Where the bounds cross, PyTorch lets the lower one win, and `clamp` the upper.
    held = x.clamp(eps, 1 - eps)
    return _logit(where(x < eps, eps, held) if eps > 0.5 else held)


@_in_float64(a=lambda c, a: c / (a * (1 - a)))
def _logit(x: Tensor) -> Tensor:
    return where(x < 0.25, (x / (1 - x)).log(), ((x * 2 - 1) / (1 - x)).log1p())


@_in_float64(a=lambda c, a: c * erfinv(a).square().exp() / TWO_BY_ROOT_PI)
def erfinv(x: Tensor) -> Tensor:
    """Halley's method, from Winitzki's approximation."""
    size = x.abs()
    logarithm = where(size < 0.5, (-size * size).log1p(), ((1 - size) * (1 + size)).log())
    middle = logarithm * 0.5 + 2 / (pi * _WINITZKI_A)
    root = ((middle * middle - logarithm / _WINITZKI_A).sqrt() - middle).clamp(min=0).sqrt()
    for _ in range(3):
        excess = where(size < 0.5, root.erf() - size, (1 - size) - root.erfc())
        step = excess * (root * root).exp() / TWO_BY_ROOT_PI
        root = root - step / (1 + root * step)
    return _with_sign(where(size == 1, inf, root), x)


# Stirling's series converges well enough from `_SHIFT` on. Its coefficients are listed from the highest power.
_SHIFT = 10
_STIRLING = [1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12]


def _log_gamma_from_one_half(x: Tensor) -> Tensor:
    is_small = x < _SHIFT
    product = small = where(is_small, x, 1)
    for step in range(1, _SHIFT):
        product = product * (small + step)
    large, series = where(is_small, x + _SHIFT, x), constant(0, x)
    for coefficient in _STIRLING:
        series = series / (large * large) + coefficient
    stirling = (large - 0.5) * (large.log() - 1) + (series / large + HALF_LN_TWO_PI_LESS_HALF)
    return stirling - where(is_small, product.log(), 0)


def lgamma(input: Tensor) -> Tensor:
    """Stirling's series, shifted below 10 and reflected below 1/2. Its derivatives are those of that formula."""
    (given,) = _floats("lgamma", input)
    x = given.to(float64)
    is_left = x < 0.5
    value = _log_gamma_from_one_half(where(is_left, 1 - x, x))
    sine = sin(where(is_left, x - x.round(), 0.5) * pi).abs()
    value = where(is_left, LN_PI - sine.log() - value, value)
    roots = (x == 1) | (x == 2)
    return where(x.abs() == inf, inf, value - where(roots, value.detach(), 0)).to(given.dtype)

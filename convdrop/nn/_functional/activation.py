"""Activation functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from convdrop._array import elementwise
from convdrop._core.arguments import axis, choice, flag, number, real
from convdrop._engine import gradients
from convdrop._functions import reductions
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import as_floats, as_tensor
from convdrop._functions.transcendental import expm1
from convdrop._graph.mode import no_grad, state
from convdrop._graph.record import record
from convdrop._ops import activation as ops
from convdrop._ops.inplace import check_writable, copy_into, update
from convdrop._ops.views import clone, reshape
from convdrop._program.calls import cached
from convdrop._tensor import Tensor
from convdrop.nn._functional.tensor_like import Same, TensorLike, as_partner, returned


@cached
def relu(input: Same, inplace: bool = False) -> Same:
    """Each element that is positive or NaN, and 0 for the rest."""
    x = as_tensor("relu", "input", input)
    return returned(x.relu_() if flag("relu", "inplace", inplace) else x.relu(), input, overwritten=inplace)


def _clamped(call: str, input: Same, low: float, high: float, inplace: bool) -> Same:
    x = as_floats(call, "input", input)
    in_place = flag(call, "inplace", inplace)
    result = update(call, ops.hardtanh, x, low, high) if in_place else ops.hardtanh(x, low, high)
    return returned(result, input, overwritten=in_place)


@cached
def hardtanh(input: Same, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Same:
    """Each element, clamped. Unlike that of `clamp`, the gradient is 0 on the bounds."""
    bounds = number("hardtanh", "min_val", min_val), number("hardtanh", "max_val", max_val)
    return _clamped("hardtanh", input, *bounds, inplace)


@cached
def relu6(input: Same, inplace: bool = False) -> Same:
    """`hardtanh` between 0 and 6."""
    return _clamped("relu6", input, 0, 6, inplace)


@cached
def leaky_relu(input: Same, negative_slope: float = 0.01, inplace: bool = False) -> Same:
    """Each positive element, and the rest times `negative_slope`."""
    x, slope = as_floats("leaky_relu", "input", input), real("leaky_relu", "negative_slope", negative_slope)
    result = (
        update("leaky_relu", ops.leak, x, x, slope) if flag("leaky_relu", "inplace", inplace) else ops.leak(x, x, slope)
    )
    return returned(result, input, overwritten=inplace)


@cached
def prelu(input: Same, weight: TensorLike) -> Same:
    """`leaky_relu` with a learned slope: one in all, or one for each channel of axis 1."""
    x: Tensor = as_floats("prelu", "input", input)
    slopes, channels = as_partner("prelu", "weight", weight, "input", x), x.shape[1] if x.ndim > 1 else 1
    if slopes.shape not in ((), (1,), (channels,)):
        raise ValueError(
            f"prelu: weight {slopes.shape} does not fit input {x.shape}. Pass shape (1,) or ({channels},)."
        )
    return returned(
        ops.leak(x, x, reshape(slopes, (slopes.numel(), *[1] * x.ndim)[: max(x.ndim - 1, 0)])), input, weight
    )


@cached
def elu(input: Same, alpha: float = 1.0, inplace: bool = False) -> Same:
    """Each positive element, and `alpha * (exp(x) - 1)` for the rest."""
    x, alpha = as_floats("elu", "input", input), real("elu", "alpha", alpha)
    result = update("elu", ops.elu, x, alpha) if flag("elu", "inplace", inplace) else ops.elu(x, alpha)
    return returned(result, input, overwritten=inplace)


@cached
def gelu(input: Same, approximate: str = "none") -> Same:
    """`x` times the normal distribution function of `x`, or with "tanh" the usual approximation of that."""
    exact = choice("gelu", "approximate", approximate, ["none", "tanh"]) == "none"
    return returned((ops.gelu if exact else ops.gelu_tanh)(as_floats("gelu", "input", input)), input)


@cached
def softplus(input: Same, beta: float = 1.0, threshold: float = 20.0) -> Same:
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` is above `threshold`."""
    options = real("softplus", "beta", beta), real("softplus", "threshold", threshold)
    return returned(ops.softplus(as_floats("softplus", "input", input), *options), input)


@cached
def sigmoid(input: Same) -> Same:
    """`1 / (1 + exp(-x))`."""
    return returned(as_tensor("sigmoid", "input", input).sigmoid(), input)


@cached
def tanh(input: Same) -> Same:
    """The hyperbolic tangent of each element."""
    return returned(as_tensor("tanh", "input", input).tanh(), input)


def _composed(call: str, function: Callable[[Tensor], Tensor], input: Same, inplace: bool) -> Same:
    x = as_floats(call, "input", input)
    if not flag(call, "inplace", inplace):
        return returned(function(x), input)
    # The derivative needs the values that are about to be overwritten.
    copy_into(call, x, function(clone(x) if check_writable(call, x) else x))
    return input


@cached
def hardsigmoid(input: Same, inplace: bool = False) -> Same:
    """`relu6(x + 3) / 6`."""
    return _composed("hardsigmoid", ops.hardsigmoid, input, inplace)


@cached
def hardswish(input: Same, inplace: bool = False) -> Same:
    """`x * hardsigmoid(x)`."""
    return _composed("hardswish", ops.hardswish, input, inplace)


@cached
def silu(input: Same, inplace: bool = False) -> Same:
    """`x * sigmoid(x)`."""
    return _composed("silu", ops.silu, input, inplace)


@cached
def mish(input: Same, inplace: bool = False) -> Same:
    """`x * tanh(softplus(x))`."""
    return _composed("mish", ops.mish, input, inplace)


@cached
def selu(input: Same, inplace: bool = False) -> Same:
    """`elu`, with the alpha and the scale that keep a mean of 0 and a variance of 1."""
    return _composed("selu", ops.selu, input, inplace)


@cached
def logsigmoid(input: Same) -> Same:
    """The logarithm of `sigmoid`, without its underflow."""
    return returned(ops.logsigmoid(as_floats("logsigmoid", "input", input)), input)


@cached
def glu(input: Same, dim: int = -1) -> Same:
    """The first half along `dim`, times the sigmoid of the second."""
    x = as_floats("glu", "input", input)
    along = axis("glu", dim, x.ndim)
    if not x.shape or x.shape[along] % 2:
        raise ValueError(f"glu: axis {dim} of input {x.shape} cannot be halved. Pass one of even size.")
    with no_grad():
        result = _gated_half(x, along)._array
    return returned(record("glu", result, ("input", x, partial(_glu_gradient, along), x)), input)


def _gated_half(x: Tensor, along: int) -> Tensor:
    values, gates = x.chunk(2, along)
    return values * gates.sigmoid()


def _glu_gradient(along: int, c: Tensor, x: Tensor) -> Tensor | None:
    if state.recording:
        own = x.view(x.shape)
        return gradients("glu", [_gated_half(own, along)], [c], [own], None, True)[0]
    out, half = x._array.empty_like(), x.shape[along] // 2
    (values, gates), (by_values, by_gates) = (
        [each.narrowed(along, range(first, first + half)) for first in (0, half)] for each in (x._array, out)
    )
    gate = elementwise("sigmoid", gates)
    # The gradient of each half is added to zeros, which leaves no -0.
    by_gates.assign("add", elementwise("sigmoid_backward", elementwise("mul", c._array, values), gate), 0)
    by_values.assign("add", elementwise("mul", c._array, gate), 0)
    return x._of(out)


@cached
def softmax(input: Same, dim: int, *, dtype: Any = None) -> Same:
    """`exp(x)`, scaled to sum to 1 along `dim`."""
    return returned(reductions.softmax(as_tensor("softmax", "input", input), dim, dtype), input)


@cached
def log_softmax(input: Same, dim: int, *, dtype: Any = None) -> Same:
    """The logarithm of `softmax`, without its underflow."""
    return returned(reductions.log_softmax(as_tensor("log_softmax", "input", input), dim, dtype), input)


def celu(input: Tensor, alpha: float = 1.0) -> Tensor:
    if not real("celu", "alpha", alpha):
        raise ValueError("celu: alpha is 0, and it divides by that. Pass another.")
    return where(input > 0, input, expm1(where(input > 0, 0, input) / alpha) * alpha)


def scaled_elu(input: Tensor, alpha: float = 1.0, scale: float = 1, input_scale: float = 1) -> Tensor:
    """ATen's `elu`, which an exported `selu` or `celu` is decomposed into."""
    if input_scale == 1:
        result = elu(input, alpha)
    else:
        result = where(input > 0, input, expm1(where(input > 0, 0, input) * input_scale) * alpha)
    return result if scale == 1 else result * scale


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return where(input.abs() <= real("hardshrink", "lambd", lambd), 0, input)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return hardshrink(input, real("softshrink", "lambd", lambd, 0)) - hardshrink(input, lambd).sign() * lambd

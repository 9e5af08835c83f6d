"""Activation functions."""

from collections.abc import Callable
from math import prod

import numpy as np

from convdrop._creation import arange
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import as_floats
from convdrop._ops.activation import leak
from convdrop._tensor import Tensor
from convdrop.nn._functional import activation as native
from convdrop.onnx._operators.checks import axis_of
from convdrop.onnx._operators.table import operator

_ONE_SIXTH = float(np.float32(1 / 6))

operator("Relu", only_moves=True)(lambda x: x.relu())
operator("Sigmoid")(lambda x: native.sigmoid(x))
operator("Tanh")(lambda x: native.tanh(x))
operator("HardSwish")(lambda x: native.hardswish(x))
operator("Mish")(lambda x: native.mish(x))
operator("LeakyRelu")(lambda x, *, alpha: native.leaky_relu(x, alpha))
operator("Elu")(lambda x, *, alpha: native.elu(x, alpha))
operator("Celu")(lambda x, *, alpha: native.celu(x, alpha))
operator("Selu")(lambda x, *, alpha, gamma: native.elu(x, alpha) * gamma)
operator("Gelu")(lambda x, *, approximate: native.gelu(x, approximate))
operator("GeGLU")(lambda a, b, *, approximate: native.gelu(a, approximate) * b)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (x.abs() + 1)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return where(x > alpha, x, 0)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    """Past 20, float32 cannot tell the function from `x`. Nor can float64 past 40."""
    return native.softplus(x, threshold=5.0 * x.dtype.itemsize)


@operator("Swish")
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return native.silu(x) if alpha == 1 else x * native.sigmoid(x * alpha)


@operator("SwiGLU")
def swiglu(a: Tensor, b: Tensor, *, alpha: float) -> Tensor:
    return swish(a, alpha=alpha) * b


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return native.hardsigmoid(x) if (alpha, beta) == (_ONE_SIXTH, 0.5) else (x * alpha + beta).clamp(0, 1)


@operator("PRelu", only_floats=True)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    result: Tensor = leak(as_floats("PRelu", "X", x), x, slope.expand(x.shape))
    return result


@operator("Shrink", only_floats=True)
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = arange(x.shape[axis], device=x.device).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))
    return places == x.argmax(axis, True) if x.numel() else x


def _add_by_rows(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name)
    def by_rows(x: Tensor, *, axis: int, opset: int) -> Tensor:
        """Before opset 13, a row is everything from `axis` on."""
        along = axis_of(axis, x.ndim)
        if opset >= 13:
            return function(x, along)
        return function(x.reshape(*x.shape[:along], prod(x.shape[along:])), along).reshape(x.shape)


_add_by_rows("Softmax", native.softmax)
_add_by_rows("LogSoftmax", native.log_softmax)
_add_by_rows("Hardmax", _hardmax)

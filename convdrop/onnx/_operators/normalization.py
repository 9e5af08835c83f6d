"""Normalisation."""

from collections.abc import Sequence
from math import prod

from convdrop._core.windows import Span, Windows
from convdrop._functions.arithmetic import where
from convdrop._ops.pool import window_sum
from convdrop._tensor import Tensor
from convdrop.nn._functional import normalization as native
from convdrop.onnx._operators.checks import axes_of, axis_of, chosen, require
from convdrop.onnx._operators.table import operator


@operator("BatchNormalization")
def batch_norm(
    x: Tensor, *vectors: Tensor, epsilon: float, momentum: float, outputs: int, training_mode: int = 0
) -> Sequence[Tensor]:
    scale, bias, mean, variance = (each.to(x.dtype) for each in vectors)
    rows = x.unsqueeze(1) if x.ndim == 1 else x
    if not training_mode and outputs == 1:
        return [native.batch_norm(rows, mean, variance, scale, bias, False, 0.0, epsilon).reshape(x.shape)]
    y, others = native.batch_norm(rows, None, None, scale, bias, True, 0.0, epsilon), [0, *range(2, x.ndim)]
    moments = rows.mean(others), rows.var(others, correction=0)
    running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), moments, strict=True)]
    return [y.reshape(x.shape), *running, *moments]


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return native.instance_norm(x, None, None, scale, bias, eps=epsilon)


@operator("GroupNormalization", ignored=["stash_type"])
def group_norm(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float) -> Tensor:
    return native.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LayerNormalization", ignored=["stash_type"])
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, outputs: int
) -> Sequence[Tensor]:
    first = axis_of(axis, x.ndim)
    shape, axes = x.shape[first:], list(range(first, x.ndim))
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y = native.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = native.layer_norm(x, shape, eps=epsilon) * scale.expand(x.shape)
        y = y if bias is None else y + bias.expand(x.shape)
    if outputs == 1:
        return [y]
    return y, x.mean(axes, True), (x.var(axes, keepdim=True, correction=0) + epsilon).rsqrt()


@operator("RMSNormalization", ignored=["stash_type"])
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float) -> Tensor:
    return native.rms_norm(x, x.shape[axis_of(axis, x.ndim) :], eps=epsilon) * scale.expand(x.shape)


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = x.norm(chosen("p", p, [1, 2]), axis_of(axis, x.ndim), True)
    return where(norm == 0, 0, x / norm)


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: list[int], epsilon: float = 1e-9) -> Tensor:
    named = axes_of(axes, x.ndim)
    return (x - x.mean(named, True)) / (x.std(named, keepdim=True, correction=0) + epsilon)


@operator("LRN")
def local_response_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    require(x.ndim >= 2 and size > 0, "it takes (N, C, ...) and a positive size.")
    channels = x.shape[1]
    span = Span(1, -min((size - 1) // 2, channels), min(size // 2, channels) + 1, 1, 1)
    squares = (x * x).reshape(len(x), channels, prod(x.shape[2:])).transpose(1, 2)
    sums = window_sum(squares, Windows((channels,), (channels,), (span,), ())).transpose(1, 2).reshape(x.shape)
    return x / (sums * (alpha / size) + bias) ** beta

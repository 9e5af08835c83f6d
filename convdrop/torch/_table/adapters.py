"""Calls the native functions whose arguments ATen orders, names or numbers differently, or takes in more forms."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import convdrop.nn.functional as F
from convdrop._core.arguments import axis
from convdrop._core.layout import broadcast_shapes
from convdrop._functions.operands import promoted
from convdrop._tensor import Tensor
from convdrop.nn._functional import distance, interpolation, loss, normalization

# By ATen's number for each.
_REDUCTIONS = ["none", "mean", "sum"]


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    if not 3 <= weight.ndim <= 5:
        raise ValueError(f"convolution: weight {weight.shape} has {weight.ndim} axes. Pass one with 3, 4 or 5.")
    function = getattr(F, f"conv{'_transpose' * transposed}{weight.ndim - 2}d")
    rest = (output_padding, groups, dilation) if transposed else (dilation, groups)
    return function(input, weight, bias, stride, padding, *rest)


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Tensor:
    return F.group_norm(input, num_groups, weight, bias, eps)


def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return normalization.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def layer_norm(
    input: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enable: bool = True
) -> Tensor:
    return normalization.layer_norm(input, shape, weight, bias, eps)


def norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    if dim == -1:
        return v.norm(pow)
    kept = axis("norm_except_dim", dim, v.ndim)
    return v.unsqueeze(-1).norm(pow, [at for at in range(v.ndim + 1) if at != kept], True).squeeze(-1)


def _adaptive_avg_pool(pool: Callable[..., Tensor], rank: int, input: Tensor, output_size: Any) -> Tensor:
    """To one element, PyTorch pools an input with any number of leading axes."""
    is_to_one = output_size in (1, [1] * rank, (1,) * rank)
    if not is_to_one or input.ndim < rank or input.ndim - rank in (1, 2):
        return pool(input, output_size)
    leading = input.shape[:-rank]
    return pool(input.reshape(1, prod(leading), *input.shape[-rank:]), 1).reshape(*leading, *[1] * rank)


adaptive_avg_pool2d = partial(_adaptive_avg_pool, F.adaptive_avg_pool2d, 2)
adaptive_avg_pool3d = partial(_adaptive_avg_pool, F.adaptive_avg_pool3d, 3)


def upsample_nearest(input: Tensor, factors: list[int] | None, *sources: Tensor) -> Tensor:
    """Takes what `if_resampled` gives."""
    return (
        interpolation.upsample_nearest(input, factors) if factors else interpolation.resample_nearest(input, *sources)
    )


def reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    """For an operator such as `__rpow__`, which is given its right operand first."""
    return lambda right, left: function(left, right)


def _in_dtype_of(operand: Tensor, losses: Tensor) -> Tensor:
    """For a loss that PyTorch computes in place, so that a wider operand does not widen it."""
    return losses.to(operand.dtype) if operand.is_floating_point() else losses


def l1_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return loss.l1_loss(input, target, reduction=_REDUCTIONS[reduction])


def huber_loss(input: Tensor, target: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
    return _in_dtype_of(input, loss.huber_loss(input, target, reduction=_REDUCTIONS[reduction], delta=delta))


def smooth_l1_loss(input: Tensor, target: Tensor, reduction: int = 1, beta: float = 1.0) -> Tensor:
    return loss.smooth_l1_loss(input, target, reduction=_REDUCTIONS[reduction], beta=beta)


def mse_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    if input.shape != target.shape:
        shape = broadcast_shapes("mse_loss", input.shape, target.shape)
        input, target = input.expand(shape), target.expand(shape)
    input = input if input.is_floating_point() else input.to(target.dtype)
    return F.mse_loss(input, target, reduction=_REDUCTIONS[reduction])


def _labels(input: Tensor, target: Tensor) -> Tensor:
    """PyTorch lets the class of an input without a batch come as a vector of one."""
    return target[0] if input.ndim == 1 and target.shape == (1,) and not target.is_floating_point() else target


def nll_loss(input: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignore_index: int = -100) -> Tensor:
    return F.nll_loss(
        input, _labels(input, target), weight, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction]
    )


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    how = _REDUCTIONS[reduction]
    return F.cross_entropy(
        input, _labels(input, target), weight, ignore_index=ignore_index, reduction=how, label_smoothing=label_smoothing
    )


def binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Tensor:
    how = _REDUCTIONS[reduction]
    losses = F.binary_cross_entropy_with_logits(input, target, weight, reduction=how, pos_weight=pos_weight)
    return _in_dtype_of(target, losses)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    if not (x1.is_floating_point() and x2.is_floating_point()):
        x1, x2 = promoted("cosine_similarity", x1, x2)[1]
    return distance.cosine_similarity(x1, x2, dim, eps)

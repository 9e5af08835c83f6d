"""Calls the native functions whose arguments ATen orders, names or numbers differently. Nothing here computes."""

from collections.abc import Callable
from typing import Any

import convdrop.nn.functional as F
from convdrop._tensor import Tensor
from convdrop.nn._functional import interpolation, loss, normalization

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
    return v.unsqueeze(-1).norm(pow, [at for at in range(v.ndim + 1) if at != dim % v.ndim], True).squeeze(-1)


def upsample_nearest(input: Tensor, factors: list[int] | None, *sources: Tensor) -> Tensor:
    """Takes what `if_resampled` gives."""
    return (
        interpolation.upsample_nearest(input, factors) if factors else interpolation.resample_nearest(input, *sources)
    )


def reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    """For an operator such as `__rpow__`, which is given its right operand first."""
    return lambda right, left: function(left, right)


def l1_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return loss.l1_loss(input, target, reduction=_REDUCTIONS[reduction])


def huber_loss(input: Tensor, target: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
    return loss.huber_loss(input, target, reduction=_REDUCTIONS[reduction], delta=delta)


def smooth_l1_loss(input: Tensor, target: Tensor, reduction: int = 1, beta: float = 1.0) -> Tensor:
    return loss.smooth_l1_loss(input, target, reduction=_REDUCTIONS[reduction], beta=beta)


def mse_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return F.mse_loss(input, target, reduction=_REDUCTIONS[reduction])


def nll_loss(input: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignore_index: int = -100) -> Tensor:
    return F.nll_loss(input, target, weight, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction])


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
        input, target, weight, ignore_index=ignore_index, reduction=how, label_smoothing=label_smoothing
    )


def binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Tensor:
    how = _REDUCTIONS[reduction]
    return F.binary_cross_entropy_with_logits(input, target, weight, reduction=how, pos_weight=pos_weight)

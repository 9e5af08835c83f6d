"""The operators that an exported graph is decomposed into, as the routed calls that they came from."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from convdrop.torch._rewrites.registry import routed_by_position


@routed_by_position("_softmax")
def _softmax(input: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    return input.softmax(dim)


@routed_by_position("_log_softmax")
def _log_softmax(input: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    return input.log_softmax(dim)


for _rank in (1, 2, 3):
    routed_by_position(f"reflection_pad{_rank}d")(partial(F.pad, mode="reflect"))
    routed_by_position(f"replication_pad{_rank}d")(partial(F.pad, mode="replicate"))
routed_by_position("_adaptive_avg_pool2d")(F.adaptive_avg_pool2d)
routed_by_position("_adaptive_avg_pool3d")(F.adaptive_avg_pool3d)


def _statistics(input: torch.Tensor, axes: list[int], eps: float, keepdim: bool = False) -> tuple[torch.Tensor, ...]:
    return input.mean(axes, keepdim), (input.var(axes, False, keepdim) + eps).rsqrt()


@routed_by_position("native_layer_norm")
def _native_layer_norm(input: torch.Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    statistics = _statistics(input.detach(), [*range(-len(shape), 0)], eps, True)
    return F.layer_norm(input, shape, weight, bias, eps), *statistics


@routed_by_position("native_group_norm")
def _native_group_norm(
    input: torch.Tensor, weight: Any, bias: Any, batch: int, channels: int, size: int, groups: int, eps: float
) -> Any:
    grouped = input.reshape(batch, groups, channels // groups * size)
    return torch.group_norm(input, groups, weight, bias, eps), *_statistics(grouped, [2], eps)


@routed_by_position("native_batch_norm")
@routed_by_position("_native_batch_norm_legit")
def _native_batch_norm(input: torch.Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *running, training, momentum, eps = rest
    mean, variance = running or (None, None)
    result = torch.batch_norm(input, weight, bias, mean, variance, training, momentum, eps, False)
    if not training:
        return result, input.new_empty(0), input.new_empty(0)
    return result, *_statistics(input.detach(), [0, *range(2, input.dim())], eps)


@routed_by_position("_native_batch_norm_legit_no_training")
def _batch_norm_in_eval(input: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    return _native_batch_norm(input, weight, bias, mean, variance, False, *rest)


@routed_by_position("_native_batch_norm_legit_functional")
def _functional_batch_norm(input: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    running = mean.clone(), variance.clone()
    return *_native_batch_norm(input, weight, bias, *running, *rest), *running


@routed_by_position("native_dropout")
def _native_dropout(input: torch.Tensor, p: float, train: bool | None) -> Any:
    scales = torch.dropout(torch.ones_like(input), p, train is not False)
    kept = scales != 0
    return torch.where(kept, input * scales, 0), kept

"""Reads through indices, whose gradients are sums, and writes through them, whose order PyTorch leaves open."""

from functools import partial
from typing import Any

import torch

from convdrop._backend import active_trace
from convdrop._functions import scattering
from convdrop._tensor import Tensor
from convdrop.torch._calls.route import Route, call, is_ours
from convdrop.torch._rewrites.registry import exact
from convdrop.torch._table.conditions import needs_gradient

_TENSOR = "a tensor"


def _get(x: Tensor, key: list[Any], *tensors: Tensor) -> Tensor:
    rest = iter(tensors)
    return x[tuple([next(rest) if each is _TENSOR else each for each in key])]


def _by_positions(name: str, tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    """For any operation that only picks elements: PyTorch picks their positions, and convdrop the elements."""
    positions = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
    picked = getattr(positions, name)(*arguments, **options)
    return call(name, Route(scattering.take), tensor, picked)


@exact("__getitem__")
def _getitem(tensor: torch.Tensor, key: Any) -> Any:
    items = key if type(key) is tuple else (key,)
    is_basic = all(type(each) in (int, slice) or each is None or each is ... for each in items)
    if is_basic or not needs_gradient(tensor) or not is_ours([tensor]):
        return NotImplemented
    tensors = [each for each in items if isinstance(each, torch.Tensor)]
    if not any(each.dim() for each in tensors) and not any(
        hasattr(each, "__len__") and not isinstance(each, torch.Tensor) for each in items
    ):
        return NotImplemented
    plain = [each for each in items if not isinstance(each, torch.Tensor)]
    # PyTorch refuses a negative step, and takes a second `...`.
    is_simple = sum(each is ... for each in plain) < 2 and all(
        each is None or each is ... or (type(each) is slice and (each.step is None or each.step > 0)) for each in plain
    )
    if is_simple and all(each.dim() and each.dtype is torch.int64 and each.device == tensor.device for each in tensors):
        template = [_TENSOR if isinstance(each, torch.Tensor) else each for each in items]
        return call("index", Route(_get), tensor, template, *tensors)
    return _by_positions("__getitem__", tensor, key)


@exact("repeat_interleave")
def _repeat_interleave(tensor: Any = None, *arguments: Any, **options: Any) -> Any:
    if not (needs_gradient(tensor) and is_ours([tensor])):
        return NotImplemented
    return _by_positions("repeat_interleave", tensor, *arguments, **options)


def _index_put(
    in_place: bool, input: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False, out: Any = None
) -> Any:
    """PyTorch refuses values of another dtype, unless they are one number that fills a mask."""
    if active_trace() or out is not None or values.dtype is not input.dtype:
        return NotImplemented
    moved = [None if each is None else each.to(input.device) for each in indices]
    if any(each is not None and each.dtype is torch.uint8 for each in moved):
        return NotImplemented
    result = call("index_put", Route(scattering.index_put), input, values, accumulate, *moved)
    return input.copy_(result) if in_place and result is not NotImplemented else result


exact("index_put")(partial(_index_put, False))
exact("index_put_")(partial(_index_put, True))

"""Rewrites of indexing and sorting, whose gradients are sums or whose ties PyTorch leaves open."""

from functools import partial
from typing import Any

import torch

from convdrop._backend import active_trace
from convdrop._functions import scattering
from convdrop._tensor import Tensor
from convdrop.torch import _compat
from convdrop.torch._binding import Arguments, Options, bound
from convdrop.torch._conditions import needs_gradient
from convdrop.torch._layouts import row_major
from convdrop.torch._rewrites import REWRITES, Rewrite, exact
from convdrop.torch._route import Route, call, is_ours, is_plain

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
    is_simple = all(each is None or each is ... or type(each) is slice for each in plain)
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
    in_place: bool, input: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False
) -> Any:
    if active_trace():
        return NotImplemented
    moved = [None if each is None else each.to(input.device) for each in indices]
    if any(each is not None and each.dtype is torch.uint8 for each in moved):
        return NotImplemented
    result = call("index_put", Route(scattering.index_put), input, values, accumulate, *moved)
    return input.copy_(result) if in_place and result is not NotImplemented else result


exact("index_put")(partial(_index_put, False))
exact("index_put_")(partial(_index_put, True))


def _is_sortable(tensor: torch.Tensor, options: Options) -> bool:
    is_simple = is_plain(tensor) and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_simple and options.get("out") is None


@exact("sort")
def _sort(input: torch.Tensor, dim: Any = -1, descending: bool = False, **options: Any) -> Any:
    if not _is_sortable(input, options):
        return NotImplemented
    return torch.sort(input, stable=True, dim=options.get("axis", dim), descending=descending)


@exact("argsort")
def _argsort(input: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    found = _sort(input.detach(), *arguments, **options)
    return found if found is NotImplemented else found.indices


def _without_ties(input: torch.Tensor, k: int, dim: int, largest: bool) -> torch.Tensor | None:
    """PyTorch selects much faster than it sorts, and has no choice if the first k + 1 all differ."""
    values, indices = input.topk(k + 1, dim, largest)
    before, after = values.narrow(dim, 0, k), values.narrow(dim, 1, k)
    return indices.narrow(dim, 0, k).contiguous() if (before > after if largest else before < after).all() else None


@exact("topk")
def _topk(input: torch.Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True, **options: Any) -> Any:
    dim = options.get("axis", dim)
    if not _is_sortable(input, options) or not 0 <= k <= (input.shape[dim] if input.dim() else 1):
        return NotImplemented
    if (
        input.dim()
        and input.is_cpu
        and k < input.shape[dim] // 8
        and not (active_trace() or _compat.is_tracing() or _compat.is_transforming())
    ):
        indices = _compat.unwatched(_without_ties, input, k, dim, largest)
        if indices is not None:
            values = (
                call("gather", Route(Tensor.gather), input, dim, indices) if needs_gradient(input) else NotImplemented
            )
            return torch.return_types.topk(
                (input.gather(dim, indices) if values is NotImplemented else values, indices)
            )
    found = _sort(input, dim, largest)
    values, indices = (each.narrow(dim, 0, k).clone() if input.dim() else each for each in found)
    return torch.return_types.topk((values, indices))


def _pooled_by_indices(name: str, rank: int, input: torch.Tensor, *arguments: Any) -> Any:
    """On row-major memory, PyTorch takes the first of equal elements."""
    _, indices = getattr(torch.ops.aten, name).default(input.detach().contiguous(), *arguments)
    values = call(name, Route(Tensor.gather, row_major), input.flatten(-rank), -1, indices.flatten(-rank))
    return values.view(indices.shape), indices


def _pooling(name: str, rank: int, inside: Rewrite, arguments: Arguments, options: Options) -> Any:
    given = bound(name, arguments, options)
    if given is None or active_trace() or not is_ours(given[0]):
        return NotImplemented
    input, *rest = given[0]
    return _pooled_by_indices(name, rank, input, *[[each] * rank if type(each) is int else each for each in rest])


for _name in (
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
):
    REWRITES[_name] = partial(_pooling, _name, int(_name[-2]))

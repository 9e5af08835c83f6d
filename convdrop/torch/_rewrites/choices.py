"""Calls in which PyTorch leaves open which element is taken: sorting, pooling by indices and resampling."""

from functools import partial
from typing import Any

import torch

from convdrop._backend import active_trace
from convdrop._tensor import Tensor
from convdrop.torch import _compat, _nearest
from convdrop.torch._calls.binding import Arguments, Options, bound
from convdrop.torch._calls.route import Route, call, is_dense, is_ours
from convdrop.torch._rewrites.registry import REWRITES, Rewrite, exact
from convdrop.torch._table.conditions import needs_gradient
from convdrop.torch._table.layouts import row_major

# `topk` tries to select, and not sort, where it takes less than one element in this many.
_SELECTED_ONE_IN = 8


def _is_sortable(tensor: torch.Tensor, options: Options) -> bool:
    """ATen calls the tensors to write to `values` and `indices`."""
    return is_dense(tensor) and options.get("out") is None and "values" not in options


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
    if not _is_sortable(input, options) or not 0 <= k <= (input.size(dim) if input.dim() else 1):
        return NotImplemented
    is_few = input.dim() and input.is_cpu and k < input.shape[dim] // _SELECTED_ONE_IN
    selects = is_few and not (active_trace() or _compat.is_tracing() or _compat.is_transforming())
    if selects and (indices := _compat.unwatched(_without_ties, input, k, dim, largest)) is not None:
        values = (
            call("gather", Route(Tensor.gather, row_major), input, dim, indices)
            if needs_gradient(input)
            else NotImplemented
        )
        return torch.return_types.topk((input.gather(dim, indices) if values is NotImplemented else values, indices))
    found = _sort(input, dim, largest)
    values, indices = (
        each.narrow(dim, 0, k).clone(memory_format=torch.contiguous_format) if input.dim() else each for each in found
    )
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


def _upsample_nearest(name: str, inside: Rewrite, arguments: Arguments, options: Options) -> Any:
    call = bound(name, arguments, options)
    return NotImplemented if call is None else _nearest.without_gradient(*call[0])


REWRITES.update({name: partial(_upsample_nearest, name) for name in (f"upsample_nearest{n}d" for n in (1, 2, 3))})

"""Calls that give a tensor other memory: `contiguous`, `to` and `resize_`."""

from typing import Any

import torch

from convdrop.torch._calls.autograd import is_recorded
from convdrop.torch._compat import aten, is_tracing, is_transforming
from convdrop.torch._crossing import PLAIN, make_resizable
from convdrop.torch._rewrites.registry import exact

# A tensor that is laid out as asked comes back as it is, and any other as a copy. Gradients are summed at a copy
# before they join those of its source. A view has them summed in that order too.


def _with_a_node(source: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if result is not source:
        return result
    view = source.view_as(source)
    if source.is_leaf and not isinstance(source, torch.nn.Parameter):
        view.retain_grad()
    return view


def _may_be_copied(tensor: torch.Tensor) -> bool:
    return (
        is_recorded([tensor])
        and type(tensor) in PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or is_tracing() or is_transforming())
    )


@exact("contiguous")
def _contiguous(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    return _with_a_node(tensor, tensor.contiguous(*arguments, **options)) if _may_be_copied(tensor) else NotImplemented


@exact("to")
def _to(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    if options.get("memory_format") in (None, torch.preserve_format) or not _may_be_copied(tensor):
        return NotImplemented
    # The method lacks some parameters of the operator.
    return _with_a_node(tensor, (aten.to if "layout" in options else torch.Tensor.to)(tensor, *arguments, **options))


@exact("resize_", "resize_as_")
def _resize(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    make_resizable(tensor)
    return NotImplemented

"""Gives a routed call's result the strides that PyTorch's would have."""

from typing import Any

import torch

import convdrop as cd
from convdrop._tensor import Tensor
from convdrop.torch import _nearest
from convdrop.torch._table.conditions import Prepared, needs_gradient

_CHANNELS_LAST = {4: (cd.channels_last, torch.channels_last), 5: (cd.channels_last_3d, torch.channels_last_3d)}


def row_major(x: Tensor) -> Tensor:
    return x.contiguous()


def image(x: Tensor) -> Tensor:
    return x if x.ndim in _CHANNELS_LAST and x.is_contiguous(_CHANNELS_LAST[x.ndim][0]) else x.contiguous()


def format_of_the_input(input: torch.Tensor, *rest: Any) -> torch.memory_format:
    return _nearest.memory_format_of(input)


def format_of_the_weight(input: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.memory_format | None:
    """In PyTorch, a channels-last weight makes the result channels-last."""
    if weight.is_contiguous() or not input.dim() == weight.dim() in _CHANNELS_LAST:
        return None
    memory_format = _CHANNELS_LAST[weight.dim()][1]
    return memory_format if weight.is_contiguous(memory_format=memory_format) else None


def in_the_layout_of_the_weight(input: torch.Tensor, *rest: Any) -> Prepared:
    """Saves rearranging the result. Not for an input in the graph: its copy would regroup a second derivative."""
    memory_format = None if needs_gradient(input) else format_of_the_weight(input, *rest)
    return (input if memory_format is None else input.contiguous(memory_format=memory_format), *rest), {}

"""Dropout whose masks follow PyTorch's generator."""

from typing import Any

import torch

import convdrop.nn.functional as F
from convdrop._random import Generator
from convdrop._tensor import Tensor
from convdrop.nn._functional.dropout import probability
from convdrop.torch import _compat, _composed
from convdrop.torch._binding import Arguments, Options
from convdrop.torch._settings import routed


def _stream(call: str) -> Options:
    """Each call takes its seed from the CPU's generator, which `manual_seed` resets and checkpointing rewinds."""
    settings = routed.settings
    if settings.outside_function and not (_compat.is_outside_function() or torch.is_inference_mode_enabled()):
        raise NotImplementedError(
            f"{call}: it is called in the forward of a custom autograd.Function. If the backward ran it again, "
            "PyTorch would draw another mask. Decorate the function that calls it with @convdrop.torch.enabled()."
        )
    # Not in place: selective checkpointing may keep a draw's result and skip it, as it may the draws before it.
    seed = int(_compat.aten.random.default(torch.empty((), dtype=torch.int64, device="cpu")))
    return {"generator": Generator(seed), "sample_offset": settings.sample_offset}


def prepare(input: torch.Tensor, p: float, train: bool) -> tuple[Arguments, Options] | None:
    """Where nothing is dropped, PyTorch returns the input itself and draws nothing."""
    return ((input, p), _stream("dropout")) if train and probability("dropout", p) else None


def of_channels(input: Tensor, p: float, **stream: Any) -> Tensor:
    if input.ndim < 2:
        raise ValueError(f"feature_dropout: input {input.shape} has no channel axis. Pass (N, C, ...).")
    function = {2: F.dropout, 3: F.dropout1d, 4: F.dropout2d, 5: F.dropout3d}.get(input.ndim)
    return function(input, p, **stream) if function else F.dropout1d(input.flatten(2), p, **stream).reshape(input.shape)


def prepare_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Arguments, Options] | None:
    if enable_gqa:
        return None
    stream = _stream("scaled_dot_product_attention") if dropout_p else {}
    return (query, key, value, attn_mask, dropout_p, is_causal, scale), stream


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, causal: bool, scale: float, **stream: Any
) -> Tensor:
    weights = _composed.attention_weights(query, key, mask, causal, scale)
    return (F.dropout(weights, p, **stream) if p else weights) @ value

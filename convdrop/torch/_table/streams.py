"""Conditions, as in conditions.py, that also give dropout a stream which follows PyTorch's generator."""

import torch

from convdrop._random import Generator
from convdrop.nn._functional.dropout import probability
from convdrop.torch import _compat
from convdrop.torch._calls.binding import Options
from convdrop.torch._settings import program, routed
from convdrop.torch._table.conditions import Prepared


def draw_seed(generator: torch.Generator | None) -> int:
    """By default from the CPU's generator, which `manual_seed` resets and checkpointing rewinds."""
    blank = torch.empty((), dtype=torch.int64, device="cpu" if generator is None else generator.device)
    # Not in place: selective checkpointing may keep a draw's result and skip it, as it may the draws before it.
    return int(_compat.aten.random.default(blank, generator=generator))


def may_be_replayed_unrouted() -> bool:
    """Whether the call is in the forward of a custom autograd.Function, whose backward would run in plain PyTorch."""
    is_inside = not (_compat.is_outside_function() or torch.is_inference_mode_enabled())
    return is_inside and routed.settings.outside_function and not program.is_on


def stream_options(call: str) -> Options:
    """The keywords that a native dropout takes for its masks."""
    if may_be_replayed_unrouted():
        raise NotImplementedError(
            f"{call}: it is called in the forward of a custom autograd.Function. If the backward ran it again, "
            "PyTorch would draw another mask. Decorate the function that calls it with @convdrop.torch.enabled()."
        )
    return {"generator": Generator(draw_seed(None)), "sample_offset": routed.settings.sample_offset}


def if_dropping(input: torch.Tensor, p: float, train: bool) -> Prepared:
    """If it is training, and `p` is not 0.

    Otherwise PyTorch returns the input itself, and draws nothing.
    """
    return ((input, p), stream_options("dropout")) if train and probability("dropout", p) else None


def with_a_stream(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Prepared:
    """Always."""
    stream = stream_options("scaled_dot_product_attention") if dropout_p else {}
    return (query, key, value, attn_mask, dropout_p, is_causal), {"scale": scale, "enable_gqa": enable_gqa, **stream}

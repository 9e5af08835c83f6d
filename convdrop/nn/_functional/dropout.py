"""Dropout of elements and of whole channels."""

from math import prod
from typing import Any

from convdrop import _random
from convdrop._backend import StandardFloatMode
from convdrop._core.arguments import flag, integer, is_number
from convdrop._functions.operands import as_floats
from convdrop._ops import dropout as _ops
from convdrop._ops.inplace import check_writable, rebase
from convdrop._random import Generator
from convdrop.nn._functional.tensor_like import Same, returned


def probability(call: str, p: Any) -> float:
    if not is_number(p):
        raise TypeError(f"{call}: p must be a number, not {p!r}.")
    with StandardFloatMode():
        if not 0 <= p <= 1:
            raise ValueError(f"{call}: p={p} is not a probability. Pass the share to drop, from 0 to 1.")
        return float(p)


def _channel_axes(call: str, rank: int, shape: tuple[int, ...]) -> int:
    """How many leading axes index the (sample, channel) pairs."""
    if len(shape) == rank + 2 or (len(shape) == rank + 1 and rank != 2):
        return len(shape) - rank
    if rank == 2 and len(shape) == 3:
        raise ValueError(
            f"{call}: input {shape} is ambiguous. For (N, C, L), call dropout1d. "
            "For one (C, H, W) sample, pass x.unsqueeze(0)."
        )
    accepted = {1: "(N, C, L) or (C, L)", 2: "(N, C, H, W)", 3: "(N, C, D, H, W) or (C, D, H, W)"}[rank]
    raise ValueError(f"{call}: input {shape} has {len(shape)} axes. Pass {accepted}.")


def drop(
    call: str, rank: int, input: Same, p: float, training: bool, inplace: bool, generator: object, sample_offset: int
) -> Same:
    """Drops whole channels of `rank` spatial axes, or with `rank=0` single elements."""
    x, p, source = as_floats(call, "input", input), probability(call, p), _random.resolve(call, generator)
    training, inplace = flag(call, "training", training), flag(call, "inplace", inplace)
    drawn_axes = _channel_axes(call, rank, x.shape) if rank else x.ndim
    per_sample = x.shape[drawn_axes - 1] if rank else prod(x.shape[1:])
    first = integer(call, "sample_offset", sample_offset) * per_sample
    if sample_offset < 0 or first + max(1, prod(x.shape[:drawn_axes])) > 2**64:
        raise ValueError(
            f"{call}: sample_offset={sample_offset} is out of range. "
            "Pass the number of samples before this shard; the stream has 2**64 draws."
        )
    if not training:
        return input
    if inplace:
        check_writable(call, x)
    mask = _ops.make_mask(_random.next_draw(source), p, first)
    if not inplace:
        return returned(_ops.dropout(x, mask, drawn_axes), input)
    rebase(x, _ops.dropout(x, mask, drawn_axes, out=x._array))
    return input


def dropout(
    input: Same,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    generator: Generator | None = None,
    sample_offset: int = 0,
) -> Same:
    """Zeroes each element with probability `p`, and scales the rest by 1 / (1 - p).

    The mask depends only on the generator and the logical index. A shard that starts `sample_offset` samples into
    a batch draws what it would in the whole batch. Unless `training`, the input itself is returned.
    """
    return drop("dropout", 0, input, p, training, inplace, generator, sample_offset)


def dropout1d(
    input: Same,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    generator: Generator | None = None,
    sample_offset: int = 0,
) -> Same:
    """`dropout` of whole channels of (N, C, L) or (C, L)."""
    return drop("dropout1d", 1, input, p, training, inplace, generator, sample_offset)


def dropout2d(
    input: Same,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    generator: Generator | None = None,
    sample_offset: int = 0,
) -> Same:
    """`dropout` of whole channels of (N, C, H, W)."""
    return drop("dropout2d", 2, input, p, training, inplace, generator, sample_offset)


def dropout3d(
    input: Same,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    generator: Generator | None = None,
    sample_offset: int = 0,
) -> Same:
    """`dropout` of whole channels of (N, C, D, H, W) or (C, D, H, W)."""
    return drop("dropout3d", 3, input, p, training, inplace, generator, sample_offset)


def feature_dropout(
    input: Same,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    generator: Generator | None = None,
    sample_offset: int = 0,
) -> Same:
    """`dropout` of whole channels of (N, C, ...), with any number of further axes."""
    shape = as_floats("feature_dropout", "input", input).shape
    if len(shape) < 2:
        raise ValueError(f"feature_dropout: input {shape} has no channel axis. Pass (N, C, ...).")
    return drop("feature_dropout", len(shape) - 2, input, p, training, inplace, generator, sample_offset)

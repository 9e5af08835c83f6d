"""Random operators. They draw from convdrop's stream, in the order of the file's nodes."""

import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context

from convdrop import _distributions
from convdrop._core.dtypes import bool_, float64
from convdrop._creation import rand, randn
from convdrop._functions.scans import cumsum
from convdrop._random import Generator, default_generator
from convdrop._tensor import Tensor
from convdrop.nn._functional.dropout import dropout as native_dropout
from convdrop.onnx._operators.checks import checked_shape, require
from convdrop.onnx._operators.table import operator
from convdrop.onnx._types import HELD_IN


class Streams:
    """One generator for the nodes without a seed, and one for each node that has its own."""

    def __init__(self, seed: int | None = None) -> None:
        self._shared = default_generator if seed is None else Generator(seed)
        self._own: dict[object, Generator] = {}

    def serve(self, function: Callable[..., Sequence[Tensor]], *operands: Tensor) -> Sequence[Tensor]:
        """Calls the function, whose random operators then draw from here."""
        context = copy_context()
        context.run(_STREAMS.set, self)
        return context.run(function, *operands)

    def generator(self, node: object, seed: float | None) -> Generator:
        if seed is None:
            return self._shared
        return self._own.setdefault(node, Generator(*struct.unpack("<Q", struct.pack("<d", seed))))


_STREAMS: ContextVar[Streams] = ContextVar("streams")


def _generator(node: object, seed: float | None) -> Generator:
    return _STREAMS.get().generator(node, seed)


@operator("RandomNormal", is_random=True, ignored=["dtype"])
@operator("RandomNormalLike", is_random=True, ignored=["dtype"])
def normal(
    *like: Tensor,
    mean: float,
    scale: float,
    output_type: int,
    node: object,
    shape: Sequence[int] = (),
    seed: float | None = None,
) -> Tensor:
    size = checked_shape(like[0].shape if like else shape)
    return randn(size, dtype=HELD_IN[output_type], generator=_generator(node, seed)) * scale + mean


@operator("RandomUniform", is_random=True, ignored=["dtype"])
@operator("RandomUniformLike", is_random=True, ignored=["dtype"])
def uniform(
    *like: Tensor,
    low: float,
    high: float,
    output_type: int,
    node: object,
    shape: Sequence[int] = (),
    seed: float | None = None,
) -> Tensor:
    size = checked_shape(like[0].shape if like else shape)
    fractions = rand(size, dtype=HELD_IN[output_type], generator=_generator(node, seed))
    return _distributions.stretched(fractions, low, high)


@operator("Bernoulli", is_random=True, ignored=["dtype"])
def bernoulli(p: Tensor, *, node: object, seed: float | None = None) -> Tensor:
    return rand(p.shape, dtype=p.dtype, device=p.device, generator=_generator(node, seed)) < p


@operator("Multinomial", is_random=True, ignored=["dtype"])
def multinomial(logits: Tensor, *, sample_size: int, node: object, seed: float | None = None) -> Tensor:
    require(logits.ndim == 2 and logits.shape[1], "the input must be (N, classes).")
    edges = cumsum(logits.to(float64).softmax(1), 1).unsqueeze(1)
    shape = checked_shape([len(logits), sample_size, 1])
    draws = rand(shape, dtype=float64, device=logits.device, generator=_generator(node, seed)) * edges[..., -1:]
    return (edges[..., :-1] <= draws).sum(2)


@operator("Dropout", numbers=["ratio", "training_mode"], is_random=True)
def dropout(
    x: Tensor, ratio: float | None = None, training_mode: bool | None = None, *, node: object, seed: float | None = None
) -> Sequence[Tensor]:
    if not training_mode:
        return x, x.new_ones((), dtype=bool_).expand(x.shape)
    scales = native_dropout(x.new_ones(x.shape), 0.5 if ratio is None else ratio, generator=_generator(node, seed))
    return x * scales, scales != 0

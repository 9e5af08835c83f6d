"""Random tensors that are made from `rand` and `randn`. Those that take a function of a draw do so in float64."""

from math import isfinite
from typing import Any

import numpy as np

from convdrop import _creation
from convdrop._backend import StandardFloatMode
from convdrop._core.arguments import real
from convdrop._core.dtypes import float64
from convdrop._functions.arithmetic import where
from convdrop._random import Generator
from convdrop._tensor import Tensor


def _like(draw: Any, like: Tensor, generator: Generator, dtype: Any = float64) -> Tensor:
    drawn: Tensor = draw(like.shape, generator=generator, dtype=dtype, device=like.device)
    return drawn


def _fractions(like: Tensor, generator: Generator) -> Tensor:
    """Strictly between 0 and 1: the middles of 2^52 equal steps."""
    return ((_like(_creation.rand, like, generator) * 2.0**52).floor() + 0.5) * 2.0**-52


def stretched(unit: Tensor, low: float, high: float) -> Tensor:
    """From [0, 1) to [low, high), by one fused multiply-add. What that rounds up to `high` becomes `low`."""
    low, high = real("uniform_", "the lower bound", low), real("uniform_", "the upper bound", high, low)
    with StandardFloatMode(), np.errstate(all="ignore"):
        width = float(unit.dtype.type(high) - unit.dtype.type(low))
    if not isfinite(width):
        raise ValueError(f"uniform_: the range from {low} to {high} is too wide for {unit.dtype}. Pass a narrower one.")
    return Tensor._of(unit._array.assign("stretch", unit._array, width, low, high))


def normal(like: Tensor, generator: Generator, mean: float = 0, std: float = 1) -> Tensor:
    drawn = _like(_creation.randn, like, generator, like.dtype)
    mean, std = real("normal_", "mean", mean), real("normal_", "std", std, 0)
    return drawn if (mean, std) == (0, 1) else Tensor._of(drawn._array.assign("add_scaled", mean, drawn._array, std))


def log_normal(like: Tensor, generator: Generator, mean: float = 1, std: float = 2) -> Tensor:
    mean, std = real("log_normal_", "mean", mean), real("log_normal_", "std", std, 5e-324)
    return (_like(_creation.randn, like, generator) * std + mean).exp()


def exponential(like: Tensor, generator: Generator, lambd: float = 1) -> Tensor:
    return _fractions(like, generator).log() / -real("exponential_", "lambd", lambd, 5e-324)


def geometric(like: Tensor, generator: Generator, p: float) -> Tensor:
    failure = _creation.tensor(-real("geometric_", "p", p, 5e-324, 1 - 2**-53), dtype=float64, device=like.device)
    return (_fractions(like, generator).log() / failure.log1p()).ceil()


def bernoulli(like: Tensor, generator: Generator, p: float = 0.5) -> Tensor:
    return _like(_creation.rand, like, generator) < real("bernoulli_", "p", p, 0, 1)


def categories(weights: Tensor, generator: Generator, count: int) -> Tensor:
    """`count` different indices along the last axis: those whose exponential clocks, at these rates, ring first."""
    if not (weights.isfinite() & (weights >= 0)).all() or not (weights > 0).any(-1).all():
        raise ValueError(
            "multinomial: a row of the weights has a negative, infinite or NaN element, or only zeros. "
            "Pass finite weights, with a positive one in each row."
        )
    rates = weights.double() / exponential(weights, generator)
    return rates.argmax(-1, keepdim=True) if count == 1 else rates.topk(count)[1]


def alpha_dropout(input: Tensor, generator: Generator, p: float, by_channel: bool) -> Tensor:
    """Dropped elements take SELU's lowest value, and an affine map then restores the mean and the variance."""
    if real("alpha_dropout", "p", p, 0, 1) == 1:
        return input * 0
    lowest = -1.7580993408473766
    scale: float = _creation.tensor((lowest * lowest * p + 1) * (1 - p), dtype=float64).rsqrt().item()
    shape = input[(..., *[slice(1)] * (input.ndim - 2))] if by_channel else input
    return where(bernoulli(shape, generator, 1 - p), input, lowest) * scale - scale * lowest * p

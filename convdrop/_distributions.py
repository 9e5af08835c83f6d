"""Random tensors that are made from `rand` and `randn`. Those that take a function of a draw do so in float64."""

from collections.abc import Callable
from math import isfinite, pi

import numpy as np

from convdrop import _creation
from convdrop._backend import StandardFloatMode
from convdrop._core.arguments import real
from convdrop._core.dtypes import DType, float64
from convdrop._functions.arithmetic import where
from convdrop._functions.transcendental import lgamma, tan
from convdrop._random import Generator
from convdrop._tensor import Tensor

# The least float above 0, as the bound of a parameter that must be positive.
_POSITIVE = 5e-324
# Poisson rates from this one on are drawn by rejection. Below it, a count of _RARE_COUNT is rarer than any fraction.
_LARGE_RATE, _RARE_COUNT = 10, 50
_SELU_LOWEST = -1.7580993408473766


def _drawn(draw: Callable[..., Tensor], like: Tensor, generator: Generator, dtype: DType = float64) -> Tensor:
    return draw(like.shape, generator=generator, dtype=dtype, device=like.device)


def _fractions(like: Tensor, generator: Generator) -> Tensor:
    """Strictly between 0 and 1: the middles of 2^52 equal steps."""
    return ((_drawn(_creation.rand, like, generator) * 2.0**52).floor() + 0.5) * 2.0**-52


def stretched(unit: Tensor, low: float, high: float) -> Tensor:
    """From [0, 1) to [low, high), by one fused multiply-add. What that rounds up to `high` becomes `low`."""
    low, high = real("uniform_", "the lower bound", low), real("uniform_", "the upper bound", high, low)
    with StandardFloatMode(), np.errstate(all="ignore"):
        width = float(unit.dtype.type(high) - unit.dtype.type(low))
    if not isfinite(width):
        raise ValueError(f"uniform_: the range from {low} to {high} is too wide for {unit.dtype}. Pass a narrower one.")
    return Tensor._of(unit._array.assign("stretch", unit._array, width, low, high))


def normal(like: Tensor, generator: Generator, mean: float = 0, std: float = 1) -> Tensor:
    drawn = _drawn(_creation.randn, like, generator, like.dtype)
    mean, std = real("normal_", "mean", mean), real("normal_", "std", std, 0)
    return drawn if (mean, std) == (0, 1) else Tensor._of(drawn._array.assign("add_scaled", mean, drawn._array, std))


def log_normal(like: Tensor, generator: Generator, mean: float = 1, std: float = 2) -> Tensor:
    mean, std = real("log_normal_", "mean", mean), real("log_normal_", "std", std, _POSITIVE)
    return (_drawn(_creation.randn, like, generator) * std + mean).exp()


def exponential(like: Tensor, generator: Generator, lambd: float = 1) -> Tensor:
    return _fractions(like, generator).log() / -real("exponential_", "lambd", lambd, _POSITIVE)


def geometric(like: Tensor, generator: Generator, p: float) -> Tensor:
    failure = _creation.tensor(-real("geometric_", "p", p, _POSITIVE, 1 - 2**-53), dtype=float64, device=like.device)
    return (_fractions(like, generator).log() / failure.log1p()).ceil()


def cauchy(like: Tensor, generator: Generator, median: float = 0, sigma: float = 1) -> Tensor:
    median, sigma = real("cauchy_", "median", median), real("cauchy_", "sigma", sigma, _POSITIVE)
    return tan((_fractions(like, generator) - 0.5) * pi) * sigma + median


def _accepted(parameters: Tensor, propose: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """Rejection sampling. In each round, the elements that have no value yet get a candidate and a verdict."""
    flat = parameters.flatten()
    values, pending = flat.new_zeros(len(flat)), _creation.arange(len(flat), device=flat.device)
    while len(pending):
        values[pending], is_accepted = propose(flat[pending])
        pending = pending[~is_accepted]
    return values.reshape(parameters.shape)


def _checked(call: str, parameters: Tensor) -> Tensor:
    if not (parameters.isfinite() & (parameters >= 0)).all():
        raise ValueError(f"{call}: a parameter is negative, infinite or NaN. Pass finite ones of at least 0.")
    return parameters.double()


def _gamma(call: str, concentration: Tensor, generator: Generator) -> Tensor:
    """Marsaglia and Tsang's method (2000). Below 1, a draw for one more is scaled down."""

    def propose(excess: Tensor) -> tuple[Tensor, Tensor]:
        x = _drawn(_creation.randn, excess, generator)
        cube = (x / (excess * 9).sqrt() + 1) ** 3
        bound = x * x / 2 + excess * (1 - cube + cube.log())
        return excess * cube, (cube > 0) & (_fractions(excess, generator).log() < bound)

    shapes = _checked(call, concentration)
    drawn = _accepted(where(shapes < 1, shapes + 1, shapes) - 1 / 3, propose)
    return where(shapes < 1, drawn * (_fractions(shapes, generator).log() / shapes).exp(), drawn)


def gamma(concentration: Tensor, generator: Generator) -> Tensor:
    """As in PyTorch, no value is below the smallest normal number."""
    drawn = _gamma("gamma", concentration, generator).to(concentration.dtype)
    return drawn.clamp(min=float(np.finfo(drawn.dtype).tiny))


def dirichlet(concentration: Tensor, generator: Generator) -> Tensor:
    """As in PyTorch, no share is 0 or 1."""
    drawn = _gamma("dirichlet", concentration, generator).clamp(min=float(np.finfo(float64).tiny))
    limits = np.finfo(concentration.dtype)
    return (drawn / drawn.sum(-1, True)).to(concentration.dtype).clamp(float(limits.tiny), float(1 - limits.epsneg))


def poisson(rate: Tensor, generator: Generator) -> Tensor:
    """Small rates invert the distribution. Large ones take Hörmann's transformed rejection (1993), and its numbers."""

    def propose(mean: Tensor) -> tuple[Tensor, Tensor]:
        u, v = _fractions(mean, generator) - 0.5, _fractions(mean, generator)
        b, margin = mean.sqrt() * 2.53 + 0.931, 0.5 - u.abs()
        a = b * 0.02483 - 0.059
        count = ((a * 2 / margin + b) * u + mean + 0.43).floor()
        height = (v * (1.1328 / (b - 3.4) + 1.1239) / (a / (margin * margin) + b)).log()
        is_below = (count >= 0) & (height <= count * mean.log() - mean - lgamma(count.clamp(min=0) + 1))
        return count, is_below | ((margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2)))

    means = _checked("poisson", rate)
    small, left = where(means < _LARGE_RATE, means, 0), _fractions(means, generator)
    counts, chance = means.new_zeros(means.shape), (-small).exp()
    for count in range(1, _RARE_COUNT):
        left = left - chance
        if not (left > 0).any():
            break
        counts, chance = counts + (left > 0), chance * small / count
    is_large = means >= _LARGE_RATE
    counts[is_large] = _accepted(means[is_large], propose)
    return counts.to(rate.dtype)


def bernoulli(like: Tensor, generator: Generator, p: float = 0.5) -> Tensor:
    return _drawn(_creation.rand, like, generator) < real("bernoulli_", "p", p, 0, 1)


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
    scale: float = _creation.tensor((_SELU_LOWEST * _SELU_LOWEST * p + 1) * (1 - p), dtype=float64).rsqrt().item()
    like = input[(..., *[slice(1)] * (input.ndim - 2))] if by_channel else input
    return where(bernoulli(like, generator, 1 - p), input, _SELU_LOWEST) * scale - scale * _SELU_LOWEST * p

"""The losses that compare probabilities or rates, with ATen's arguments. Those that take logits are in loss.py."""

from math import pi

from convdrop._functions.arithmetic import where
from convdrop._functions.transcendental import xlogy
from convdrop._graph.record import record
from convdrop._tensor import Tensor
from convdrop.nn._functional.aten_reduction import MEAN, reduced
from convdrop.nn._functional.loss import check_fits_input

# PyTorch's bounds, which keep `binary_cross_entropy` and its gradient finite at probabilities of 0 and 1.
_LEAST_LOGARITHM, _LEAST_DIVISOR = -100, 1e-12


def binary_cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN) -> Tensor:
    if not ((input >= 0) & (input <= 1) & (target >= 0) & (target <= 1)).all():
        raise ValueError(
            "binary_cross_entropy: input or target lies outside 0 to 1. Use binary_cross_entropy_with_logits."
        )
    x, y = input.detach(), target.detach()
    values = (y - 1) * (-x).log1p().clamp(min=_LEAST_LOGARITHM) - y * x.log().clamp(min=_LEAST_LOGARITHM)
    losses = record(
        "binary_cross_entropy",
        values._array,
        ("input", input, lambda c, x, y: c * (x - y) / ((1 - x) * x).clamp(min=_LEAST_DIVISOR), input, target),
        ("target", target, lambda c, x: c * ((-x).log1p() - x.log()), input),
    )
    if weight is not None:
        check_fits_input("binary_cross_entropy", "weight", weight, input)
    return reduced(losses if weight is None else losses * weight, reduction).to(input.dtype)


def kl_div(input: Tensor, target: Tensor, reduction: int = MEAN, *, log_target: bool = False) -> Tensor:
    return reduced(target.exp() * (target - input) if log_target else xlogy(target, target) - target * input, reduction)


def poisson_nll_loss(input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int) -> Tensor:
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        count = where(target > 1, target.to(losses.dtype), 1)
        losses = losses + where(target > 1, count * count.log() - count + (count * (2 * pi)).log() * 0.5, 0)
    return reduced(losses, reduction)

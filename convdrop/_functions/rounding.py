"""Rounding towards zero and to decimals, and the divisions that go with them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from convdrop._functions import arithmetic
from convdrop._functions.operands import promoted
from convdrop._ops.arithmetic import constant

if TYPE_CHECKING:
    from convdrop._tensor import Tensor


def trunc(input: Tensor) -> Tensor:
    return arithmetic.where(input < 0, input.ceil(), input.floor())


def divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        return trunc(arithmetic.div(input, other))
    return arithmetic.div(input, other, rounding_mode=rounding_mode)


def fmod(input: Tensor, other: Tensor | float) -> Tensor:
    """The remainder that has the sign of `input`."""
    x, y = promoted("fmod", input, other)[1]
    sign = arithmetic.where((x < 0) | (1 / x < 0), -1, constant(1, x))
    return arithmetic.remainder(x * sign, abs(y)) * sign


def round_to(input: Tensor, *, decimals: int) -> Tensor:
    scale = float(10 ** min(abs(decimals), 308))
    return (input * scale).round() / scale if decimals >= 0 else (input / scale).round() * scale

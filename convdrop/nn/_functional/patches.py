"""`unfold` and `fold`, which are each other's adjoints, and unpooling. Overlaps are added in the order of the taps."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from convdrop._core.arguments import integers, per_axis
from convdrop._core.dtypes import int64
from convdrop._functions.operands import uploaded
from convdrop._functions.scattering import index_add, index_select, scatter
from convdrop._tensor import Tensor
from convdrop.nn._functional.padding import pad


def _places(call: str, like: Tensor, size: Sequence[int], *window: Any) -> tuple[Tensor, Sequence[int]]:
    """For each tap and each patch, the place in the padded plane. Then the padding."""
    names = [("kernel_size", 1), ("dilation", 1), ("padding", 0), ("stride", 1)]
    kernel, dilation, padding, stride = (
        per_axis(call, name, integers(call, name, value), 2, least)
        for (name, least), value in zip(names, window, strict=True)
    )
    (rows, columns), lines = (side + 2 * margin for side, margin in zip(size, padding, strict=True)), []
    for length, taps, apart, step in zip((rows, columns), kernel, dilation, stride, strict=True):
        lines.append(np.arange(taps)[:, None] * apart + np.arange(0, length - (taps - 1) * apart, step))
    if not (lines[0].size and lines[1].size):
        raise ValueError(
            f"{call}: a kernel of {kernel} with dilation {dilation} does not fit in {tuple(size)}. Pad it."
        )
    places = lines[0][:, None, :, None] * columns + lines[1][None, :, None, :]
    return uploaded(places.reshape(prod(kernel), -1), like, int64), padding


def unfold(input: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    if input.ndim not in (3, 4):
        raise ValueError(f"unfold: input has shape {input.shape}. Pass (N, C, H, W) or (C, H, W).")
    places, (top, left) = _places("unfold", input, input.shape[-2:], kernel_size, dilation, padding, stride)
    taps = index_select(pad(input, [left, left, top, top]).flatten(-2), -1, places.flatten())
    return taps.reshape(*input.shape[:-3], input.shape[-3] * len(places), places.shape[1])


def fold(input: Tensor, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    height, width = per_axis("fold", "output_size", integers("fold", "output_size", output_size), 2, 1)
    places, (top, left) = _places("fold", input, (height, width), kernel_size, dilation, padding, stride)
    if input.ndim not in (2, 3) or input.shape[-2] % len(places) or input.shape[-1] != places.shape[1]:
        raise ValueError(f"fold: input has shape {input.shape}, but needs (N, C * {len(places)}, {places.shape[1]}).")
    leading, padded = (*input.shape[:-2], input.shape[-2] // len(places)), (height + 2 * top, width + 2 * left)
    taps = input.reshape(*leading, places.numel())
    planes = index_add(input.new_zeros((*leading, prod(padded))), -1, places.flatten(), taps)
    return planes.reshape(*leading, *padded)[..., top : top + height, left : left + width]


def max_unpool(input: Tensor, indices: Tensor, output_size: Sequence[int], *window: Any) -> Tensor:
    rank = len(output_size)
    if indices.shape != input.shape or input.ndim - rank not in (1, 2):
        raise ValueError(f"max_unpool: input {input.shape} and indices {indices.shape} must be those of one pooling.")
    blank = input.new_zeros((*input.shape[:-rank], prod(output_size)))
    return scatter(blank, -1, indices.flatten(-rank), input.flatten(-rank)).reshape(*input.shape[:-rank], *output_size)

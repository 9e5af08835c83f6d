"""Pooling. ONNX may pad the two ends of an axis differently, so the windows are built here."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop._core.dtypes import float32
from convdrop._core.windows import Span, Windows
from convdrop._creation import arange
from convdrop._functions.operands import uploaded
from convdrop._functions.scattering import index_copy
from convdrop._ops.pool import indices_of, window_max, window_sum
from convdrop._tensor import Tensor
from convdrop.onnx._operators.checks import checked_shape, require
from convdrop.onnx._operators.table import operator
from convdrop.onnx._operators.windows import EXPLICIT_PADS, Axis, Sizes, axes_given, per_axis, sliding_axes


def _count(axis: Axis, ceil_mode: bool) -> int:
    """Rounding up adds no window that would start past the input."""
    count = (axis.length + axis.before + axis.after - axis.span + (axis.stride - 1) * ceil_mode) // axis.stride + 1
    return count - (ceil_mode and (count - 1) * axis.stride >= axis.length + axis.before)


def _taps(axis: Axis, count: int, with_padding: bool) -> NDArray[Any]:
    """How many of each window's taps lie on the input, or on that and its padding."""
    starts = np.arange(count) * axis.stride - axis.before
    low, high = (-axis.before, axis.length + axis.after) if with_padding else (0, axis.length)
    first, end = (np.clip(-((starts - edge) // axis.dilation), 0, axis.taps) for edge in (low, high))
    taps: NDArray[Any] = end - first
    return taps


def _windows(x: Tensor, axes: Sequence[Axis], ceil_mode: bool) -> Windows:
    counts = [_count(axis, ceil_mode) for axis in axes]
    require(min(counts) > 0, "the kernel is larger than the padded input.")
    checked_shape([*x.shape[:2], *counts])
    is_filled = all(_taps(axis, count, False).min() > 0 for axis, count in zip(axes, counts, strict=True))
    require(is_filled, "a window holds only padding.")
    spans = tuple([Span(each.stride, -each.before, each.span - each.before, 1, each.dilation) for each in axes])
    return Windows(x.shape[2:], tuple(counts), spans, ())


def _is_ceiled(ceil_mode: int, auto_pad: str) -> bool:
    return bool(ceil_mode) and auto_pad in EXPLICIT_PADS


@operator("MaxPool", only_moves=True)
def max_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    outputs: int,
    storage_order: int,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    ceil_mode: int = 0,
) -> Sequence[Tensor]:
    axes = sliding_axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    windows = _windows(x, axes, _is_ceiled(ceil_mode, auto_pad))
    maxima, marks = window_max(x if x.is_floating_point() else x.to(float32), windows, outputs > 1)
    if marks is None:
        return [maxima]
    places, sizes = x._of(indices_of(marks)), x.shape[2:]
    if storage_order:
        parts = [places // prod(sizes[at + 1 :]) % size * prod(sizes[:at]) for at, size in enumerate(sizes)]
        places = sum(parts[1:], parts[0])
    planes = arange(prod(x.shape[:2]), device=x.device).reshape(x.shape[:2] + (1,) * len(sizes))
    return maxima, places + planes * prod(sizes)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    count_include_pad: int,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    ceil_mode: int = 0,
) -> Tensor:
    axes = sliding_axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    windows = _windows(x, axes, _is_ceiled(ceil_mode, auto_pad))
    taps = [_taps(axis, count, bool(count_include_pad)) for axis, count in zip(axes, windows.output_size, strict=True)]
    counts: Any = prod(np.ix_(*[(each if np.ptp(each) else each[:1]).astype(float) for each in taps]))
    return window_sum(x, windows) / (counts.item() if counts.size == 1 else uploaded(counts, x))


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    p: int,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    ceil_mode: int = 0,
) -> Tensor:
    require(p > 0, "p must be positive.")
    axes = sliding_axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    return window_sum(x.abs() ** p, _windows(x, axes, _is_ceiled(ceil_mode, auto_pad))) ** (1 / p)


@operator("MaxUnpool", lists=["output_shape"])
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
) -> Tensor:
    rank = x.ndim - 2
    require(rank > 0 and indices.shape == x.shape, "the input and the indices must both be (N, C, ...).")
    kernel, steps = per_axis("kernel_shape", kernel_shape, rank, 1), per_axis("strides", strides, rank, 1)
    pads = per_axis("pads", pads, 2 * rank, 0)
    sizes = [(x.shape[2 + at] - 1) * steps[at] + kernel[at] - pads[at] - pads[rank + at] for at in range(rank)]
    whole = x.new_zeros(checked_shape(output_shape or [*x.shape[:2], *sizes]))
    return index_copy(whole.flatten(), 0, indices.flatten(), x.flatten()).reshape(whole.shape)


@operator("Col2Im", lists=["image_shape", "block_shape"])
def col2im(
    columns: Tensor,
    image_shape: list[int],
    block_shape: list[int],
    *,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
) -> Tensor:
    """The taps are added in row-major order."""
    require(columns.ndim == 3 and min(block_shape, default=0) > 0, "it takes (N, C * taps, windows).")
    leading = len(columns), columns.shape[1] // prod(block_shape)
    image = columns.new_zeros(()).expand(checked_shape([*leading, *image_shape]))
    axes = axes_given(image, block_shape, strides, dilations, pads, "NOTSET")
    counts = [_count(axis, False) for axis in axes]
    require(min(counts) > 0 and columns.numel(), "the block is larger than the padded image, or the input is empty.")
    blocks = columns.reshape(*leading, *block_shape, *counts)
    padded = columns.new_zeros([*leading, *[each.before + each.length + each.after for each in axes]])
    for tap in np.ndindex(*block_shape):
        pairs = zip(tap, axes, counts, strict=True)
        reached = [slice(at * a.dilation, at * a.dilation + count * a.stride, a.stride) for at, a, count in pairs]
        padded[..., *reached] += blocks[:, :, *tap]
    return padded[..., *[slice(each.before, each.before + each.length) for each in axes]]


def _spatial(x: Tensor) -> list[int]:
    require(x.ndim > 2, "the input must be (N, C) and at least one more axis.")
    return list(range(2, x.ndim))


operator("GlobalAveragePool")(lambda x: x.mean(_spatial(x), True))
operator("GlobalMaxPool")(lambda x: x.amax(_spatial(x), True))
operator("GlobalLpPool")(lambda x, *, p: x.norm(p, _spatial(x), True))

"""Short-time Fourier transforms, as products with Fourier bases, and windows.

A complex number is a last axis of two reals. A frame's bins do not depend on the other frames.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import isqrt, pi
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop import _creation
from convdrop._backend import Tracing
from convdrop._core.arguments import count
from convdrop._core.dtypes import DType, float64, int64
from convdrop._functions.operands import uploaded
from convdrop._functions.products import multiplied
from convdrop._functions.scattering import index_select
from convdrop._functions.transcendental import cos, sin
from convdrop._host import in_standard_mode
from convdrop._ops.resample import resampled_at_once
from convdrop._tensor import Tensor
from convdrop.nn._functional.conv import conv_transpose1d
from convdrop.nn._functional.linear import linear
from convdrop.nn._functional.padding import pad

# As in PyTorch, a sample whose squared windows sum to less counts as uncovered.
_LEAST_ENVELOPE = 1e-11


@in_standard_mode
def _waves(size: int, dtype: DType) -> NDArray[Any]:
    """(2, size): the real and imaginary parts of `exp(-2 pi i k / size)`. On the axes, they are exact."""
    steps = np.arange(size)
    with Tracing(None):
        angles = _creation.tensor(np.minimum(steps, size - steps) * (2 * pi / size))
        waves = np.array([cos(angles).numpy(), sin(angles).numpy() * np.where(2 * steps > size, 1, -1)])
    return np.where(4 * steps % size == 0, waves.round(), waves).astype(dtype)


@lru_cache(4)
def _basis(size: int, bins: int, dtype: DType) -> NDArray[Any]:
    """(2 * bins, 1, size): both parts of each bin's wave."""
    turns = np.arange(bins)[:, None] * np.arange(size) % size
    return _waves(size, dtype)[:, turns].transpose(1, 0, 2).reshape(2 * bins, 1, size)


@lru_cache(8)
def _stages(size: int, bins: int, dtype: DType) -> tuple[NDArray[Any], NDArray[Any]]:
    """Cooley and Tukey's two factors, for a frame as a matrix. An even count of columns keeps the middle bin real.

    The first transforms each column, with its twiddles. The second then transforms the complex rows.
    """
    columns = max([each for each in range(1, isqrt(2 * size) + 1) if not size % each and each % 2 == size % 2])
    rows, waves = size // columns, _waves(size, dtype)
    places = np.arange(size).reshape(rows, columns).T
    first = np.moveaxis(waves[:, places[..., None] * np.arange(rows) % size], 0, -1)
    real, imaginary = waves[:, np.arange(0, bins, rows)[:, None] * np.arange(columns) % size]
    second = np.array([[real, -imaginary], [imaginary, real]]).transpose(2, 0, 3, 1)
    return first.reshape(columns, rows, 2 * rows), second.reshape(-1, 2 * columns)


def _centred(call: str, like: Tensor, window: Tensor | None, length: int, size: int) -> Tensor:
    if not 0 < length <= size or (window is not None and window.shape != (length,)):
        given = None if window is None else window.shape
        raise ValueError(f"{call}: win_length={length} must be at most n_fft={size}, and the length of window {given}.")
    taps = like.new_ones(length) if window is None else window.to(like.dtype)
    return pad(taps, [(size - length) // 2, (size - length + 1) // 2])


@in_standard_mode
def stft(
    input: Tensor, size: int, hop: int, length: int, window: Tensor | None, normalized: bool, onesided: bool
) -> Tensor:
    if input.ndim not in (1, 2) or not 0 < size <= input.shape[-1] or hop < 1:
        raise ValueError(
            f"stft: n_fft={size} and hop_length={hop} do not fit input {input.shape}. Pass (N, L), L >= n_fft."
        )
    bins, taps = size // 2 + 1 if onesided else size, _centred("stft", input, window, length, size)
    first, second = (uploaded(each, input) for each in _stages(size, bins, input.dtype))
    places = np.arange(0, input.shape[-1] - size + 1, hop)[:, None] + np.arange(size)
    # As one tap of weight 1, its rule holds no array, so the bridge can cache the call.
    frames = resampled_at_once(input, input.ndim - 1, (places.reshape(1, -1), np.ones((1, places.size))))
    frames = index_select(input, -1, uploaded(places.ravel(), input, int64)) if frames is None else frames
    (columns, rows, _), frame_count = first.shape, frames.numel() // size
    frames = frames.reshape(frame_count, size) * (taps / np.sqrt(size).item() if normalized else taps)
    by_columns = multiplied("stft", frames.reshape(frame_count, rows, columns).permute(2, 0, 1), first, row_major=False)
    whole = linear(by_columns.reshape(columns, frame_count, rows, 2).permute(1, 2, 0, 3).flatten(2), second)
    spectrum = whole.reshape(frame_count, rows, len(second) // 2, 2).transpose(1, 2).flatten(1, 2)[:, :bins]
    return spectrum.reshape(*input.shape[:-1], len(places), bins, 2).transpose(-3, -2)


@in_standard_mode
def istft(
    input: Tensor,
    size: int,
    hop: int,
    length: int,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    samples: int | None,
) -> Tensor:
    """Only the bins up to the middle one are read, since the signal is real."""
    bins = size // 2 + 1
    if input.ndim not in (3, 4) or input.shape[-3] not in (bins, size) or not input.numel() or not 0 < hop <= length:
        raise ValueError(
            f"istft: n_fft={size}, hop_length={hop} and win_length={length} do not fit input {input.shape[:-1]}. "
            f"Pass (N, {bins}, frames), and a hop of at most the window."
        )
    taps = _centred("istft", input, window, length, size)
    # Each bin but the first and a middle one stands for its mirror image too.
    counts = np.where(2 * np.arange(bins) % size, 2, 1).repeat(2) / (np.sqrt(size) if normalized else size)
    weight = uploaded(_basis(size, bins, input.dtype), input) * uploaded(counts[:, None, None], input) * taps
    signal = conv_transpose1d(input[..., :bins, :, :].transpose(-2, -1).flatten(-3, -2), weight, stride=hop)[..., 0, :]
    envelope = conv_transpose1d(input.new_ones((1, input.shape[-2])), taps.square().reshape(1, 1, size), stride=hop)[0]
    start = size // 2 * center
    kept = slice(start, len(envelope) - start if samples is None else start + samples)
    if (envelope[kept] < _LEAST_ENVELOPE).any():
        raise ValueError(f"istft: at hop_length={hop}, the windows leave a sample uncovered. Pass a smaller hop.")
    result = signal[..., kept] / envelope[kept]
    return pad(result, [0, 0 if samples is None else samples - result.shape[-1]])


@in_standard_mode
def window(call: str, length: int, periodic: bool, coefficients: Sequence[float] | None) -> Tensor:
    """In float64: a sum of cosines with these coefficients, or with None a triangle."""
    if count(call, "window_length", length) < 2:
        return _creation.ones(length, dtype=float64)
    period, steps = length - (not periodic), np.arange(length)
    turns = _creation.tensor(np.minimum(steps, period - steps) / period)
    if coefficients is None:
        return turns * 2
    return sum([cos(turns * (2 * pi * at)) * each for at, each in enumerate(coefficients)], turns * 0)

"""Short-time Fourier transforms, as convolutions with the Fourier basis, and windows.

A complex number is a last axis of two reals. An FFT would be faster, but each bin here is one chain, in any batch.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import pi
from typing import Any

import numpy as np

from convdrop import _creation
from convdrop._backend import Tracing
from convdrop._core.arguments import count
from convdrop._core.dtypes import DType, float64
from convdrop._functions.operands import uploaded
from convdrop._functions.transcendental import cos, sin
from convdrop._host import in_standard_mode
from convdrop._tensor import Tensor
from convdrop.nn._functional.conv import conv1d, conv_transpose1d
from convdrop.nn._functional.padding import pad


@lru_cache(4)
@in_standard_mode
def _basis(size: int, bins: int, dtype: DType) -> Any:
    """(2 * bins, 1, size): the real and imaginary parts of each bin's wave. On the axes, they are exact."""
    steps = np.arange(size)
    with Tracing(None):
        angles = _creation.tensor(np.minimum(steps, size - steps) * (2 * pi / size))
        waves = np.array([cos(angles).numpy(), sin(angles).numpy() * np.where(2 * steps > size, 1, -1)])
    waves = np.where(4 * steps % size == 0, waves.round(), waves).astype(dtype)
    return waves[:, np.arange(bins)[:, None] * steps % size].transpose(1, 0, 2).reshape(2 * bins, 1, size)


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
    weight = uploaded(_basis(size, bins, input.dtype), input) * (taps / np.sqrt(size).item() if normalized else taps)
    spectrum = conv1d(input.unsqueeze(-2), weight, stride=hop)
    return spectrum.reshape(*input.shape[:-1], bins, 2, spectrum.shape[-1]).transpose(-2, -1)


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
    """Of the bins up to the middle one."""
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
    if (envelope[kept] < 1e-11).any():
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

"""Nearest-neighbour `interpolate`. Unless a factor is whole, PyTorch's choice of source depends on the layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from convdrop._backend import StandardFloatMode

# In two dimensions, PyTorch takes a row-major input to another kernel when its result's sides add up to at most this.
_SMALL_RESULT = 128


class ResizedAxis(NamedTuple):
    before: int
    after: int
    scale_factor: float | None

    @property
    def whole_factor(self) -> int | None:
        factor, rest = divmod(self.after, self.before)
        return factor if not rest and self.scale_factor in (None, factor) else None


def axes_of(input: torch.Tensor, output_size: Any, *scales: Any) -> list[ResizedAxis] | None:
    """From the arguments of either overload. None if PyTorch would refuse them, or the input is empty."""
    before = input.shape[2:]
    if len(scales) == 1 and isinstance(scales[0], Sequence):
        if output_size is not None or len(scales[0]) != len(before):
            return None
        scales = tuple(scales[0])
        output_size = [int(size * scale) for size, scale in zip(before, scales, strict=True)]
    sizes = [output_size] * len(before) if isinstance(output_size, int) else output_size
    if not sizes or len(sizes) != len(before) or min(sizes) < 1 or not input.numel():
        return None
    factors = [scale if scale and scale > 0 else None for scale in (*scales, *[None] * len(before))]
    return [ResizedAxis(*each) for each in zip(before, sizes, factors, strict=False)]


def sources(input: torch.Tensor, axes: list[ResizedAxis]) -> list[torch.Tensor]:
    """For each axis, the index that each element of the result is read from: PyTorch's, for a row-major input."""
    is_small = len(axes) == 2 and sum(axis.after for axis in axes) <= _SMALL_RESULT
    real: Any = np.float64 if input.dtype is torch.float64 and not is_small else np.float32
    found = []
    for before, after, scale_factor in axes:
        with StandardFloatMode():
            is_exact = scale_factor is None or (is_small and after in (before, 2 * before))
            scale = real(before) / real(after) if is_exact or scale_factor is None else real(1 / scale_factor)
            places = (np.arange(after).astype(real) * scale).astype(np.float32)
        found.append(torch.from_numpy(np.minimum(places.astype(np.int64), before - 1)).to(input.device))
    return found


def centred_sources(input: torch.Tensor, axes: list[ResizedAxis]) -> list[torch.Tensor]:
    """The same for the mode "nearest-exact", which samples at the centres of the result's elements."""
    found = []
    for before, after, scale_factor in axes:
        with StandardFloatMode():
            scale = np.float32(1 / scale_factor) if scale_factor else np.float32(before) / np.float32(after)
            places = ((np.arange(after) + 0.5) * float(scale)).astype(np.float32)
        found.append(torch.from_numpy(np.minimum(places.astype(np.int64), before - 1)).to(input.device))
    return found


def memory_format_of(input: torch.Tensor) -> torch.memory_format:
    """That of PyTorch's result."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.dim())
    is_last = last is not None and input.stride(1) < input.stride(-1) and not input.is_contiguous()
    return last if last and is_last else torch.contiguous_format


def without_gradient(input: torch.Tensor, *sizes: Any) -> Any:
    """In any dtype. Whole factors are left to PyTorch."""
    axes = axes_of(input, *sizes)
    if axes is None or all(axis.whole_factor for axis in axes) or input.is_quantized:
        return NotImplemented
    result = input
    for axis, indices in enumerate(sources(input, axes), 2):
        result = result[(slice(None),) * axis + (indices,)]
    return result.contiguous(memory_format=memory_format_of(input))

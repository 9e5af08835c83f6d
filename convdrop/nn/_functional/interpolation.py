"""Resizing of (N, C, ...).

Linear and cubic interpolation take one axis at a time from the last, with weights that are computed in float64.
With nearest neighbours, an element's gradient is the sum over its copies.
"""

from collections.abc import Sequence
from functools import reduce
from math import prod
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop._core.arguments import check_elements, integers, per_axis
from convdrop._core.dtypes import int64
from convdrop._core.layout import Shape
from convdrop._functions.operands import as_tensor, uploaded
from convdrop._functions.scattering import index_select
from convdrop._host import in_standard_mode
from convdrop._ops.checks import check_same_device
from convdrop._ops.resample import Taps, resampled_at_once
from convdrop._ops.views import contiguous
from convdrop._tensor import Tensor
from convdrop.nn._functional.tensor_like import Same, TensorLike, returned

# Keys's parameter, as PyTorch sets it. With antialiasing it follows Pillow.
_CUBIC_A, _ANTIALIASED_CUBIC_A = -0.75, -0.5


def cubic(distance: Any, a: float, is_near: bool) -> Any:
    """Keys's kernel, at a distance of up to 1 or else from 1 to 2."""
    if is_near:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def cubic_weights(fraction: Any) -> list[Any]:
    distances = fraction + 1, fraction, 1 - fraction, 2 - fraction
    return [cubic(distance, _CUBIC_A, at in (1, 2)) for at, distance in enumerate(distances)]


def _plain_taps(before: int, after: int, step: float, align_corners: bool, is_cubic: bool) -> Taps:
    places = np.arange(after) * step if align_corners else (np.arange(after) + 0.5) * step - 0.5
    places = places if is_cubic else places.clip(min=0)
    first = np.minimum(np.floor(places), before - 1)
    fraction = (places - first).clip(0, 1)
    offsets, weights = (range(-1, 3), cubic_weights(fraction)) if is_cubic else (range(2), [1 - fraction, fraction])
    return np.array([(first + offset).clip(0, before - 1) for offset in offsets]), np.array(weights)


def _antialiased_taps(before: int, after: int, step: float, align_corners: bool, is_cubic: bool) -> Taps:
    """The kernel widens with the step, and what lies inside the image is scaled to a sum of 1."""
    width = max(step, 1)
    reach, centres = (1 + is_cubic) * width, (np.arange(after) + 0.5) * step
    first, end = np.trunc(centres - reach + 0.5).clip(min=0), np.trunc(centres + reach + 0.5).clip(max=before)
    indices = first + np.arange(max(int((end - first).max()), 1))[:, None]
    distance = abs((indices - centres + 0.5) / width)
    if is_cubic:
        near, far = cubic(distance, _ANTIALIASED_CUBIC_A, True), cubic(distance, _ANTIALIASED_CUBIC_A, False)
    else:
        near, far = 1 - distance, 0
    weights = np.where((indices < end) & (distance < 2), np.where(distance < 1, near, far), 0)
    total = sum(weights)
    return np.minimum(indices, np.maximum(end - 1, 0)).clip(max=before - 1), weights / np.where(total, total, 1)


def resampled(x: Tensor, along: int, taps: Taps) -> Tensor:
    """The taps' products are added in order."""
    if (result := resampled_at_once(x, along, taps)) is not None:
        return result

    def term(indices: NDArray[Any], weights: NDArray[Any]) -> Tensor:
        spread = uploaded(weights, x).reshape(len(weights), *[1] * (x.ndim - along - 1))
        return index_select(x, along, uploaded(indices, x, int64)) * spread

    return reduce(add, map(term, *taps))


@in_standard_mode
def interpolate(
    input: Tensor,
    size: Sequence[int],
    scale_factors: Sequence[float | None],
    align_corners: bool,
    is_cubic: bool,
    antialias: bool,
) -> Tensor:
    """A scale factor, where there is one, sets the step between samples in place of the ratio of the sizes."""
    x, taps_of = input, _antialiased_taps if antialias else _plain_taps
    for along, after, factor in reversed(list(zip(range(2, x.ndim), size, scale_factors, strict=True))):
        before = x.shape[along]
        if before == after and (not is_cubic or antialias or factor in (None, 1)):
            continue
        if align_corners:
            step = (before - 1) / (after - 1) if after > 1 else 0.0
        else:
            step = 1 / factor if factor else before / after
        x = resampled(x, along, taps_of(before, after, step, align_corners, is_cubic))
    return x.clone() if x is input else x


def _spatial_input(call: str, input: object) -> Tensor:
    x = as_tensor(call, "input", input)
    if x.ndim < 3:
        raise ValueError(f"{call}: input {x.shape} has no spatial axis. Pass (N, C, ...).")
    return x


def upsample_nearest(input: Same, scale_factor: int | Sequence[int]) -> Same:
    """Repeats each element a whole number of times along each spatial axis."""
    call = "upsample_nearest"
    x: Tensor = _spatial_input(call, input)
    factors = per_axis(call, "scale_factor", integers(call, "scale_factor", scale_factor), x.ndim - 2, 1)
    leading: Shape = x.shape[:2]
    pairs: list[tuple[int, int]] = list(zip(x.shape[2:], factors, strict=True))
    shape = (*leading, *map(prod, pairs))
    check_elements(call, shape)
    spread: Tensor = x.reshape(*leading, *[each for size, _ in pairs for each in (size, 1)])
    spread = spread.expand(*leading, *[each for pair in pairs for each in pair])
    if x.shape[1] > 1 and x.stride(1) == 1 and max(factors) > 1:
        # The result stays channels last, so that whole pixels are copied rather than transposed.
        spread = contiguous(spread, (0, *range(2, spread.ndim), 1))
    return returned(spread.reshape(shape), input)


def resample_nearest(input: Same, *sources: TensorLike) -> Same:
    """For each spatial axis, `sources` has a vector: the index that each element of the result is read from."""
    call, x = "resample_nearest", _spatial_input("resample_nearest", input)
    vectors = [as_tensor(call, "each of sources", each) for each in sources]
    if len(vectors) != x.ndim - 2 or any(each.ndim != 1 or each.dtype is not int64 for each in vectors):
        given = [(each.shape, str(each.dtype)) for each in vectors]
        raise ValueError(f"{call}: sources {given} do not fit input {x.shape}. Pass {x.ndim - 2} vectors of int64.")
    for axis, indices in enumerate(vectors, 2):
        check_same_device(call, "input", x, "a source", indices)
        x = x[(slice(None),) * axis + (indices,)]
    return returned(x, input, *sources)

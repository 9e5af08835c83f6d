"""Sampling of (N, C, ...) at the places that a grid gives, from -1 to 1 on each axis, with the last axis first."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from convdrop._functions.arithmetic import where
from convdrop._functions.operands import uploaded
from convdrop._host import in_standard_mode
from convdrop._ops import selection
from convdrop._tensor import Tensor
from convdrop.nn._functional.interpolation import cubic_weights

# By ATen's numbers.
LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def _padded(places: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    if padding == REFLECTION:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        distance = where(places < low, low - places, places - low)
        rest = distance % max(span, 1)
        places = where(distance // max(span, 1) % 2 == 0, rest + low, span - rest + low)
    # A place on the border has no gradient, and NaN goes to 0.
    return places if padding == ZEROS else where(places > 0, where(places < size - 1, places, size - 1), 0)


def _taps(grid: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: whole places, which may lie outside, and their weights."""
    places = (grid + 1) * ((size - 1) / 2) if align_corners else (grid + 1) * (size / 2) - 0.5
    places = places if mode == CUBIC else _padded(places, size, padding, align_corners)
    if mode == NEAREST:
        # The weight is 1. It is computed from the places so that the grid gets a gradient, of 0, and not None.
        return [(places.detach().round(), places.round().sign() * 0 + 1)]
    first = places.detach().floor()
    fraction = places - first
    if mode == LINEAR:
        return [(first, 1 - fraction), (first + 1, fraction)]
    weights = enumerate(cubic_weights(fraction), -1)
    return [(_padded(first + offset, size, padding, align_corners), weight) for offset, weight in weights]


def grid_sample(input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """The corners are added in row-major order."""
    sizes = input.shape[2:]
    if not sizes or 0 in sizes or grid.ndim != input.ndim or (len(grid), grid.shape[-1]) != (len(input), len(sizes)):
        raise ValueError(
            f"grid_sample: input {input.shape} and grid {grid.shape} do not fit. Pass (N, C, H, W) with "
            "(N, h, w, 2), or (N, C, D, H, W) with (N, d, h, w, 3)."
        )
    if grid.dtype is not input.dtype:
        raise TypeError(f"grid_sample: input has dtype {input.dtype}, and grid {grid.dtype}. Convert one of them.")
    planes, points = input.flatten(2), grid.flatten(1, -2).unsqueeze(1)
    shape, axes = (*input.shape[:2], points.shape[2]), []
    for at, size in enumerate(sizes):
        taps = _taps(points[..., -1 - at], size, mode, padding, align_corners)
        stride = prod(sizes[at + 1 :])
        axes.append([(place.long().clamp(0, size - 1) * stride, (place >= 0) & (place < size), w) for place, w in taps])
    total: Any = None
    for (offsets, inside, weight), *others in product(*axes):
        for more, also_inside, factor in others:
            offsets, inside, weight = offsets + more, inside & also_inside, weight * factor
        values = selection.gather(planes, selection.Selection(planes.shape, shape, (0, 1, offsets._array)))
        term = (where(inside, values, 0) if padding == ZEROS else values) * weight
        total = term if total is None else total + term
    return total.reshape(*input.shape[:2], *grid.shape[1:-1])  # type: ignore[no-any-return]


@in_standard_mode
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    sides = size[2:]
    if theta.shape != (size[0], len(sides), len(sides) + 1):
        raise ValueError(f"affine_grid: theta {theta.shape} does not fit size {size}. Pass (N, 2, 3) or (N, 3, 4).")
    steps = [(2 * np.arange(side) + 1 - side) / max(side - align_corners, 1) for side in sides]
    base = np.stack([*np.meshgrid(*steps, indexing="ij")[::-1], np.ones(sides)], -1).reshape(-1, len(sides) + 1)
    return (uploaded(base, theta) @ theta.transpose(1, 2)).reshape(size[0], *sides, len(sides))

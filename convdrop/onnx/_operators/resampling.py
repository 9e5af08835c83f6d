"""Resizing and sampling. Places and weights are computed in float64, from the sizes alone."""

from collections.abc import Callable, Sequence
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convdrop._core.dtypes import bool_, float64, int64
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import uploaded
from convdrop._functions.scattering import index_select
from convdrop._ops.resample import Taps
from convdrop._tensor import Tensor
from convdrop.nn._functional import grids
from convdrop.nn._functional.interpolation import cubic, resampled, upsample_nearest
from convdrop.onnx._operators.checks import axes_of, checked_shape, chosen, require
from convdrop.onnx._operators.table import operator

Places = NDArray[Any]
_ROUNDINGS: dict[str, Callable[[Places], Places]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# How far each kernel reaches.
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}


def _snapped(quotients: Places) -> Places:
    """Each that float32 rounds to a whole or half number becomes that, as in ONNX Runtime.

    A file's scale of 1/3 is a little more than a third, so that 1 divided by it would fall short of pixel 3.
    """
    halves = np.round(2 * quotients) / 2
    return np.where(quotients.astype(np.float32) == halves, halves, quotients)


class _Axis(NamedTuple):
    """The scale is `over / under`, so that a ratio of sizes is not rounded."""

    before: int
    after: int
    over: float
    under: float
    region: Sequence[float]

    def places(self, mode: str, snaps: bool) -> Places:
        """Where each output lies in the input."""
        index, last, (start, end) = np.arange(self.after), self.before - 1, self.region
        width, is_single = self.before * self.over / self.under, self.after == 1
        corners, centres = (each * self.under / self.over for each in (index, index + 0.5))
        if snaps:
            corners, centres = _snapped(corners), _snapped(centres)
        formulas: dict[str, Callable[[], Places]] = {
            "half_pixel": lambda: centres - 0.5,
            "half_pixel_symmetric": lambda: self.before / 2 * (1 - self.after / width) + centres - 0.5,
            "pytorch_half_pixel": lambda: (centres - 0.5) * (not is_single),
            "tf_half_pixel_for_nn": lambda: centres,
            "asymmetric": lambda: corners,
            "align_corners": lambda: index * last / (1 if is_single else self.after - 1),
            "tf_crop_and_resize": lambda: (
                (index + (start + end) * last / 2)
                if is_single
                else start * last + index * (end - start) * last / (self.after - 1)
            ),
        }
        places: Places = chosen("coordinate_transformation_mode", mode, formulas)()
        return places

    def taps(self, places: Places, radius: int, a: float, antialias: bool, exclude_outside: bool) -> Taps:
        width = max(self.under / self.over, 1) if antialias else 1
        reach = ceil(radius * width)
        checked_shape([2 * reach, self.after])
        indices = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
        distance = abs(indices - places) / width
        near, far = (cubic(distance, a, True), cubic(distance, a, False)) if radius == 2 else (1 - distance, 0)
        weights = np.where(distance < 1, near, np.where(distance < 2, far, 0))
        if exclude_outside:
            weights = np.where((indices >= 0) & (indices < self.before), weights, 0)
        if antialias or exclude_outside:
            total = sum(weights)
            weights = weights / np.where(total, total, 1)
        return indices.clip(0, self.before - 1), weights


def _axes(x: Tensor, named: list[int], roi: Any, scales: Any, sizes: Any, policy: str) -> dict[int, _Axis]:
    require(bool(scales) != bool(sizes), "it needs scales or sizes, and not both.")
    require(len(scales or sizes) == len(named), "it needs a scale or a size for each axis.")
    require(all(np.isfinite(roi)) and len(roi) in (0, 2 * len(named)), "roi needs a start and an end for each axis.")
    lengths = [x.shape[at] for at in named]
    regions = zip(roi, roi[len(named) :], strict=False) if roi else [(0, 1)] * len(named)
    if scales:
        require(all(0 < scale < 2**31 for scale in scales), "each scale must be positive.")
        # As in ONNX's own inference of shapes, the product is rounded to float32 first.
        sizes, ratios = [int(np.float32(n * s)) for n, s in zip(lengths, scales, strict=True)], [(s, 1) for s in scales]
    elif choose := chosen("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}):
        over, under = choose(zip(sizes, lengths, strict=True), key=lambda pair: pair[0] / pair[1])
        sizes, ratios = [floor(length * over / under + 0.5) for length in lengths], [(over, under)] * len(named)
    else:
        ratios = list(zip(sizes, lengths, strict=True))
    rows = zip(named, lengths, sizes, ratios, regions, strict=True)
    return {at: _Axis(length, size, *ratio, region) for at, length, size, ratio, region in rows}


def _nearest(x: Tensor, sources: dict[int, Places]) -> Tensor:
    factors = {at: len(each) // x.shape[at] for at, each in sources.items()}
    repeats = {
        at: factor
        for at, factor in factors.items()
        if at >= 2 and factor and np.array_equal(sources[at], np.arange(x.shape[at]).repeat(factor))
    }
    for at in sources.keys() - repeats:
        x = index_select(x, at, uploaded(sources[at], x, int64))
    return upsample_nearest(x, [repeats.get(at, 1) for at in range(2, x.ndim)]) if repeats else x


@operator("Resize", lists=["roi", "scales", "sizes"])
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    mode: str,
    opset: int,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: Sequence[int] = (),
) -> Tensor:
    """Before opset 11, the scales are the second input, and nearest neighbours round up where an axis shrinks."""
    is_cropped, radius = coordinate_transformation_mode == "tf_crop_and_resize", chosen("mode", mode, _RADII)
    scales, named = roi if opset < 11 else scales, axes_of(axes or range(x.ndim), x.ndim)
    found = _axes(x, named, roi or [] if is_cropped else [], scales, sizes, keep_aspect_ratio_policy)
    shape = checked_shape([found[at].after if at in found else size for at, size in enumerate(x.shape)])
    if 0 in shape:
        return x.new_zeros(shape)
    require(x.numel(), "an empty input cannot grow.")
    snaps = bool(scales) and not radius
    places = {at: axis.places(coordinate_transformation_mode, snaps) for at, axis in found.items()}
    places = {at: each for at, each in places.items() if not np.array_equal(each, np.arange(x.shape[at]))}
    if radius:
        y = x if x.is_floating_point() else x.to(float64)
        for at in sorted(places, reverse=True):
            y = resampled(
                y, at, found[at].taps(places[at], radius, cubic_coeff_a, bool(antialias), bool(exclude_outside))
            )
        y = y if x.is_floating_point() else y.round()
    else:
        rounding = chosen("nearest_mode", nearest_mode, _ROUNDINGS)
        whole = {at: (np.ceil if opset < 11 and found[at].over < 1 else rounding)(each) for at, each in places.items()}
        y = _nearest(x, {at: each.clip(0, x.shape[at] - 1) for at, each in whole.items()})
    for at, each in places.items() if is_cropped else ():
        is_outside = uploaded((each < 0) | (each > x.shape[at] - 1), y, bool_).reshape(-1, *[1] * (x.ndim - at - 1))
        y = where(is_outside, extrapolation_value, y)
    return y


@operator("Upsample", lists=["scales"])
def upsample(x: Tensor, scales: list[float], *, mode: str) -> Tensor:
    return resize(x, scales, mode=mode, opset=10)


@operator("GridSample", only_floats=True)
def grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    kernels = {"linear": grids.LINEAR, "nearest": grids.NEAREST, "cubic": grids.CUBIC}
    kernel = chosen("mode", mode.removeprefix("bi"), kernels)
    paddings = {"zeros": grids.ZEROS, "border": grids.BORDER, "reflection": grids.REFLECTION}
    require(x.ndim <= 5, "the input may have at most 3 axes after (N, C).")
    padding = chosen("padding_mode", padding_mode, paddings)
    return grids.grid_sample(x, grid.to(x.dtype), kernel, padding, bool(align_corners))


@operator("AffineGrid", lists=["size"])
def affine_grid(theta: Tensor, size: list[int], *, align_corners: int) -> Tensor:
    require(len(size) in (4, 5), "size must be (N, C, H, W) or (N, C, D, H, W).")
    checked_shape([size[0], 16, *size[2:]])
    return grids.affine_grid(theta, size, bool(align_corners))

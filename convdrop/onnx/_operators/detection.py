"""What detectors do with their boxes."""

from collections.abc import Iterator
from math import ceil

import numpy as np

from convdrop._core.dtypes import int64
from convdrop._functions.arithmetic import maximum, minimum
from convdrop._functions.operands import uploaded
from convdrop._functions.shapes import stack
from convdrop._host import to_numpy
from convdrop._ops.resample import Taps
from convdrop._tensor import Tensor
from convdrop.nn._functional.interpolation import resampled
from convdrop.onnx._operators.checks import checked_shape, chosen, require
from convdrop.onnx._operators.table import operator


def _kept(low: Tensor, high: Tensor, most: int, threshold: float) -> Iterator[int]:
    """Of boxes in descending order of score, those that no better one that is kept overlaps too much."""
    sides, is_alive = high - low, np.ones(len(low), bool)
    areas = sides[:, 0] * sides[:, 1]
    for _ in range(most):
        if not is_alive.any():
            return
        yield (best := int(is_alive.argmax()))
        shared = (minimum(high, high[best]) - maximum(low, low[best])).relu()
        overlaps = shared[:, 0] * shared[:, 1]
        is_alive &= ~to_numpy((overlaps / (areas + areas[best] - overlaps) > threshold)._array)
        is_alive[best] = False


@operator("NonMaxSuppression", numbers=["most", "iou_threshold", "score_threshold"], reads_all=True)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: int | None = None,
    iou_threshold: float | None = None,
    score_threshold: float | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    fits = scores.ndim == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, "it takes boxes of (N, count, 4) and scores of (N, classes, count).")
    a, b = boxes.chunk(2, 2)
    low, high = (a - b / 2, a + b / 2) if center_point_box else (minimum(a, b), maximum(a, b))
    ranked, order = (to_numpy(each._array) for each in scores.topk(scores.shape[2], 2))
    rows = []
    for sample, label in np.ndindex(scores.shape[:2]) if scores.numel() else ():
        candidates = order[sample, label]
        if score_threshold is not None:
            candidates = candidates[ranked[sample, label] > score_threshold]
        if len(candidates):
            kept = _kept(low[sample][candidates], high[sample][candidates], most or 0, iou_threshold or 0)
            rows += [(sample, label, candidates[at]) for at in kept]
    return uploaded(np.reshape(rows, (-1, 3)), boxes, int64)


def _samples(start: float, extent: float, bins: int, ratio: int, size: int) -> Taps:
    """Evenly spread over each bin. One that lies more than a pixel outside counts as 0."""
    (count,) = checked_shape([bins * max(ratio if ratio > 0 else ceil(extent / bins), 1)])
    places = start + (np.arange(count) + 0.5) * extent / count
    is_inside, places = (places >= -1) & (places <= size) & (ratio > 0 or extent > 0), places.clip(0, size - 1)
    low = np.floor(places)
    return np.array([low, np.minimum(low + 1, size - 1)]), np.array([1 - (places - low), places - low]) * is_inside


@operator("RoiAlign", lists=["samples"], reads_all=True)
def roi_align(
    x: Tensor,
    regions: Tensor,
    samples: list[int],
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    """As in ONNX Runtime, "max" takes the largest of the weighted corners."""
    require(x.ndim == 4 and x.numel() and regions.shape == (len(samples), 4), "it takes (N, C, H, W) and (count, 4).")
    require(min(output_height, output_width) > 0 and min(samples, default=0) >= 0, "a size or index is out of range.")
    offsets = {"half_pixel": 0.5, "output_half_pixel": 0}
    offset, bins = chosen("coordinate_transformation_mode", coordinate_transformation_mode, offsets), []
    corners = regions * spatial_scale - offset
    require(corners.isfinite().all(), "the regions must be finite.")
    for sample, (left, top, right, bottom) in zip(samples, corners.tolist(), strict=True):
        height, width = (extent if offset else max(extent, 1) for extent in (bottom - top, right - left))
        rows = _samples(top, height, output_height, sampling_ratio, x.shape[2])
        columns = _samples(left, width, output_width, sampling_ratio, x.shape[3])
        if chosen("mode", mode, ["avg", "max"]) == "avg":
            values = resampled(resampled(x[sample], 1, rows), 2, columns)
        else:
            tall, wide = ([(places[[at]], weights[[at]]) for at in (0, 1)] for places, weights in (rows, columns))
            values = stack([resampled(resampled(x[sample], 1, a), 2, b) for a in tall for b in wide]).amax(0)
        values = values.reshape(x.shape[1], output_height, -1, output_width, values.shape[2] // output_width)
        bins.append(values.mean((2, 4)) if mode == "avg" else values.amax((2, 4)))
    return stack(bins) if bins else x.new_zeros(checked_shape([0, x.shape[1], output_height, output_width]))

"""Reads and writes through indices. Updates of one element take effect in row-major order."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from convdrop._array import elementwise
from convdrop._core.dtypes import float64, int64
from convdrop._creation import arange
from convdrop._functions import arithmetic, scattering
from convdrop._functions.operands import uploaded
from convdrop._host import to_numpy
from convdrop._ops import regions
from convdrop._ops.selection import checked_indices
from convdrop._tensor import Tensor
from convdrop.onnx._operators.checks import axis_of, checked_shape, chosen, require
from convdrop.onnx._operators.table import operator

_REDUCTIONS = {"mul": arithmetic.mul, "max": arithmetic.maximum, "min": arithmetic.minimum}


def _from_start(indices: Tensor, size: int) -> Tensor:
    return indices._of(checked_indices("indexing", "indices", indices._array, size, from_end=True))


@operator("Gather", literals=["indices"], only_moves=True)
def gather(x: Tensor, indices: Tensor | int, *, axis: int) -> Tensor:
    along = axis_of(axis, x.ndim)
    if isinstance(indices, int):
        return regions.index(x, [indices if at == along else slice(None) for at in range(x.ndim)])
    picked = x[(slice(None),) * along + (indices.flatten(),)]
    return picked.reshape((*x.shape[:along], *indices.shape, *x.shape[along + 1 :]))


@operator("GatherElements", only_moves=True)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis_of(axis, x.ndim)]))


def _rows(x: Tensor, indices: Tensor, batch_axes: int) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """`x` as rows, the row that each tuple of indices names, and the shape of what those select."""
    end = batch_axes + sum(indices.shape[-1:])
    require(
        0 <= batch_axes < indices.ndim and end <= x.ndim and x.shape[:batch_axes] == indices.shape[:batch_axes],
        "the last axis of the indices must hold at most one for each axis of the data, after equal batch axes.",
    )
    batches, tuples = prod(x.shape[:batch_axes]), prod(indices.shape[batch_axes:-1])
    table = indices._array.reshaped((batches, tuples, end - batch_axes))
    places = uploaded(np.arange(batches)[:, None], indices)._array
    for at, size in enumerate(x.shape[batch_axes:end]):
        column = table.view(table.shape[:2], table.strides[:2], at * table.strides[2])
        places = elementwise("add_scaled", checked_indices("indexing", "indices", column, size, True), places, size)
    rows = x.reshape(prod(x.shape[:end]), prod(x.shape[end:]))
    flat = places.broadcast_to((batches, tuples)).reshaped((batches * tuples,))
    return rows, x._of(flat), indices.shape[:-1] + x.shape[end:]


@operator("GatherND", only_moves=True)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows, places, shape = _rows(x, indices, batch_dims)
    return scattering.index_select(rows, 0, places).reshape(shape)


def _scattered(rows: Tensor, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if chosen("reduction", reduction, ["none", "add", "mean", *_REDUCTIONS]) == "none":
        return scattering.index_copy(rows, 0, places, updates)
    if reduction == "add":
        return scattering.index_add(rows, 0, places, updates)
    if reduction == "mean":
        wide = float64 if rows.is_floating_point() else int64
        sums = scattering.index_add(rows.to(wide), 0, places, updates.to(wide))
        counts = scattering.index_add(sums.new_ones(sums.shape), 0, places, sums.new_ones(updates.shape))
        return sums / counts if rows.is_floating_point() else sums // counts
    # In round n, each row takes its nth update.
    combine: Callable[[Tensor, Tensor], Tensor] = _REDUCTIONS[reduction]
    targets, rows = to_numpy(places._array), rows.clone()
    order = np.argsort(targets, kind="stable")
    rounds = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    for taken in np.split(order[np.argsort(rounds, kind="stable")], np.cumsum(np.bincount(rounds))[:-1]):
        rows[targets[taken]] = combine(rows[targets[taken]], updates[taken])
    return rows


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    rows, places, shape = _rows(x, indices, 0)
    require(updates.shape == shape, f"the updates must have shape {shape}.")
    return _scattered(rows, places, updates.reshape(len(places), rows.shape[1]), reduction).reshape(x.shape)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none") -> Tensor:
    along, places = axis_of(axis, x.ndim), indices.new_zeros(())
    require(updates.shape == indices.shape and indices.ndim == x.ndim, "the updates must have the indices' shape.")
    for at, (size, count) in enumerate(zip(x.shape, indices.shape, strict=True)):
        own = indices if at == along else arange(count, device=x.device).reshape(count, *[1] * (x.ndim - at - 1))
        places = places * size + _from_start(own, size)
    return _scattered(x.flatten(), places.flatten(), updates.flatten(), reduction).reshape(x.shape)


@operator("OneHot", numbers=["depth"], only_moves=True)
def one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int) -> Tensor:
    require(values.shape == (2,), "values must hold the two for off and on.")
    along, (classes,), whole = axis_of(axis, indices.ndim + 1), checked_shape([int(depth)]), indices.to(int64)
    numbers = arange(classes, device=indices.device).reshape(classes, *[1] * (indices.ndim - along))
    is_on = arithmetic.where(whole < 0, whole + classes, whole).unsqueeze(along) == numbers
    return arithmetic.where(is_on, values[1], values[0])


@operator("NonZero", reads_all=True)
def nonzero(x: Tensor) -> Tensor:
    return uploaded(np.argwhere(to_numpy((x != 0)._array)).T, x, int64)


@operator("Compress", reads_all=True, only_moves=True)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return gather(x.flatten() if axis is None else x, nonzero(condition.flatten())[0], axis=axis or 0)


@operator("ReverseSequence", only_moves=True)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    require(x.ndim >= 2 and {batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be the first two.")
    require(lengths.shape == (x.shape[batch_axis],), "sequence_lens needs one length for each sample.")
    times = arange(x.shape[time_axis], device=x.device).unsqueeze(batch_axis)
    ends = lengths.unsqueeze(time_axis)
    sources = arithmetic.where(times < ends, ends - 1 - times, times)
    return x.gather(time_axis, sources.reshape(x.shape[:2] + (1,) * (x.ndim - 2)).expand(x.shape))

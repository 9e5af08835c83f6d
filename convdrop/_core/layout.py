"""Arithmetic on shapes and strides, for every device. Strides count elements."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

Shape = tuple[int, ...]
Strides = tuple[int, ...]

MAX_RANK = 32
MAX_ELEMENTS = 2**59


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Strides:
    """Strides without gaps. `order` lists the axes from the outermost; the default is row-major."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


row_major_strides = lru_cache(maxsize=4096)(dense_strides)


def axis_order(shape: Shape, strides: Strides) -> list[int]:
    """The axes from the outermost in memory. A broadcast axis says nothing, and keeps its place."""
    telling = [axis for axis, stride in enumerate(strides) if stride]
    ranked = iter(sorted(telling, key=lambda axis: (-abs(strides[axis]), shape[axis] == 1)))
    return [next(ranked) if stride else axis for axis, stride in enumerate(strides)]


def is_dense(shape: Shape, strides: Strides, order: Sequence[int] | None = None) -> bool:
    dense = dense_strides(shape, order)
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))


@lru_cache(maxsize=4096)
def strides_like(shape: Shape, model_shape: Shape, model_strides: Strides) -> Strides:
    """Dense strides in the model's axis order. A dense model of the same shape lends its own."""
    order = axis_order(model_shape, model_strides)
    if shape == model_shape and 0 not in shape and is_dense(shape, model_strides, order):
        return model_strides
    return dense_strides(shape, order)


@lru_cache(maxsize=4096)
def extent(shape: Shape, strides: Strides) -> tuple[int, int]:
    """The lowest offset in use, and one past the highest."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + 1


@lru_cache(maxsize=4096)
def may_overlap(shape: Shape, strides: Strides) -> bool:
    """False if each axis steps over all the finer ones, as in any slice or permutation of a dense array."""
    reach = 0
    for stride, size in sorted((abs(stride), size) for size, stride in zip(shape, strides, strict=True) if size > 1):
        if stride <= reach:
            return 0 not in shape
        reach += (size - 1) * stride
    return False


def coordinates(shape: Shape, strides: Strides, offset: int) -> list[int]:
    """The index of the element at `offset`, in a layout of which `may_overlap` is false."""
    found, rest = [0] * len(shape), offset - extent(shape, strides)[0]
    for axis in sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])):
        if shape[axis] > 1:
            steps, rest = divmod(rest, abs(strides[axis]))
            found[axis] = steps if strides[axis] > 0 else shape[axis] - 1 - steps
    return found


@lru_cache(maxsize=4096)
def reduced_shape(shape: Shape, axes: Shape) -> Shape:
    """That of a reduction over `axes` with `keepdim`."""
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def broadcast_shapes(call: str, a: Shape, b: Shape) -> Shape:
    if a == b:
        return a
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise ValueError(f"{call}: shapes {a} and {b} do not broadcast. From the right, sizes must be equal or 1.")
    return tuple(n if m == 1 else m for m, n in pairs)


def broadcast_strides(shape: Shape, strides: Strides, target: Shape) -> Strides:
    if shape == target:
        return strides
    added = len(target) - len(shape)
    return (0,) * added + tuple(s if m == n else 0 for m, n, s in zip(shape, target[added:], strides, strict=True))


@lru_cache(maxsize=4096)
def reshaped_strides(shape: Shape, strides: Strides, target: Shape) -> Strides | None:
    """The strides that show the same elements in the same order as `target`, if there are any."""
    if prod(shape) <= 1:
        return dense_strides(target)
    runs: list[tuple[int, int]] = []  # (size, stride) of evenly spaced elements, outermost first
    for size, stride in zip(shape, strides, strict=True):
        if size > 1:
            runs.append((size * runs.pop()[0] if runs and runs[-1][1] == size * stride else size, stride))
    result = []
    left, step = runs.pop()
    for size in reversed(target):
        if left == 1 and size > 1:
            left, step = runs.pop()
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))

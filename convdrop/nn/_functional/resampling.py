"""Nearest-neighbour resampling of (N, C, ...). An element's gradient is the sum over its copies."""

from collections.abc import Sequence
from math import prod

from convdrop._core.arguments import check_elements, integers, per_axis
from convdrop._core.dtypes import int64
from convdrop._core.layout import Shape
from convdrop._functions.operands import as_tensor
from convdrop._ops.operands import check_same_device
from convdrop._ops.views import contiguous
from convdrop._tensor import Tensor
from convdrop.nn._functional.operands import Same, TensorLike, returned


def _input(call: str, input: object) -> Tensor:
    x = as_tensor(call, "input", input)
    if x.ndim < 3:
        raise ValueError(f"{call}: input {x.shape} has no spatial axis. Pass (N, C, ...).")
    return x


def upsample_nearest(input: Same, scale_factor: int | Sequence[int]) -> Same:
    """Repeats each element a whole number of times along each spatial axis."""
    call = "upsample_nearest"
    x: Tensor = _input(call, input)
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
    call, x = "resample_nearest", _input("resample_nearest", input)
    vectors = [as_tensor(call, "each of sources", each) for each in sources]
    if len(vectors) != x.ndim - 2 or any(each.ndim != 1 or each.dtype is not int64 for each in vectors):
        given = [(each.shape, str(each.dtype)) for each in vectors]
        raise ValueError(f"{call}: sources {given} do not fit input {x.shape}. Pass {x.ndim - 2} vectors of int64.")
    for axis, indices in enumerate(vectors, 2):
        check_same_device(call, "input", x, "a source", indices)
        x = x[(slice(None),) * axis + (indices,)]
    return returned(x, input, *sources)

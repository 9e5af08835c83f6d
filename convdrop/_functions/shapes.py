"""Functions that rearrange elements. They return views where they can."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import TYPE_CHECKING

from convdrop._core import arguments, dtypes, layout
from convdrop._core.arguments import Dims, axes, axis, count, flag, integers, star_integers
from convdrop._core.layout import Shape
from convdrop._functions.operands import as_tensor, as_tensors
from convdrop._ops import regions, views
from convdrop._ops.checks import check_same_device

if TYPE_CHECKING:
    from convdrop._tensor import Tensor

Size = int | Sequence[int]


def numel(input: Tensor) -> int:
    """The number of elements."""
    return as_tensor("numel", "input", input)._array.size


def clone(input: Tensor) -> Tensor:
    """A dense copy, with its axes in the same order in memory."""
    return views.clone(as_tensor("clone", "input", input))


def reshape(input: Tensor, *sizes: Size, shape: Size | None = None) -> Tensor:
    """The same elements in another shape: a view where the strides allow one. One size may be -1."""
    x = as_tensor("reshape", "input", input)
    return views.reshape(x, views.infer_shape("reshape", x.shape, star_integers("reshape", "shape", sizes, shape)))


def view(input: Tensor, *shape: Size) -> Tensor:
    """Like `reshape`, but never copies."""
    target = views.infer_shape("view", input.shape, star_integers("view", "shape", shape))
    if layout.reshaped_strides(input.shape, input.stride(), target) is None:
        raise ValueError(
            f"view: shape {input.shape} with strides {input.stride()} has no view as {target}. Use reshape."
        )
    return views.reshape(input, target)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the axes from `start_dim` to `end_dim` into one."""
    x = as_tensor("flatten", "input", input)
    start, end = axis("flatten", start_dim, x.ndim), axis("flatten", end_dim, x.ndim) + 1
    if start >= end:
        raise ValueError(f"flatten: start_dim={start_dim} comes after end_dim={end_dim}. Swap them.")
    return views.reshape(x, (*x.shape[:start], prod(x.shape[start:end]), *x.shape[end:]))


def without_axes(call: str, x: Tensor, reduced: Shape, keepdim: bool) -> Tensor:
    """Removes axes of size 1, unless `keepdim`."""
    if flag(call, "keepdim", keepdim):
        return x
    return views.reshape(x, tuple([size for at, size in enumerate(x.shape) if at not in reduced]))


def squeeze(input: Tensor, dim: Dims = None) -> Tensor:
    """Removes the axes of size 1, or those of them that `dim` names."""
    x = as_tensor("squeeze", "input", input)
    named = () if isinstance(dim, Sequence) and not dim else axes("squeeze", dim, x.ndim)
    return without_axes("squeeze", x, tuple(at for at in named if x.shape[at] == 1), False)


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Inserts an axis of size 1."""
    x = as_tensor("unsqueeze", "input", input)
    at = axis("unsqueeze", dim, x.ndim + 1)
    arguments.check_rank("unsqueeze", x.ndim + 1)
    return views.reshape(x, (*x.shape[:at], 1, *x.shape[at:]))


def permute(input: Tensor, *order: Size, dims: Size | None = None) -> Tensor:
    """A view with the axes in the given order."""
    x, given = as_tensor("permute", "input", input), star_integers("permute", "dims", order, dims)
    chosen = tuple(axis("permute", dim, x.ndim) for dim in given)
    if sorted(chosen) != list(range(x.ndim)):
        raise ValueError(f"permute: dims {given} must name each axis of shape {x.shape} once.")
    return views.permute(x, chosen)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two axes swapped."""
    x = as_tensor("transpose", "input", input)
    first, second = axis("transpose", dim0, x.ndim), axis("transpose", dim1, x.ndim)
    return views.permute(x, tuple({first: second, second: first}.get(at, at) for at in range(x.ndim)))


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix, as a view."""
    x = as_tensor("t", "input", input)
    if x.ndim > 2:
        raise ValueError(f"t: input {x.shape} has more than 2 axes. Use transpose or permute.")
    return transpose(x, 0, -1)


def flip(input: Tensor, dims: Size) -> Tensor:
    """A copy with some axes reversed."""
    x, named = as_tensor("flip", "input", input), integers("flip", "dims", dims)
    flipped = axes("flip", named, x.ndim) if named else ()
    return views.clone(regions.index(x, [slice(None, None, -1 if at in flipped else 1) for at in range(x.ndim)]))


def expand(input: Tensor, *sizes: Size) -> Tensor:
    """A view that repeats the axes of size 1, and may add leading ones. A size of -1 keeps its axis."""
    given = star_integers("expand", "sizes", sizes)
    added = len(given) - input.ndim
    pairs = list(zip((1,) * added + input.shape, given, strict=False))
    shape = tuple(old if new == -1 and at >= added else new for at, (old, new) in enumerate(pairs))
    if added < 0 or any(new < 0 or old not in (1, new) for (old, _), new in zip(pairs, shape, strict=True)):
        raise ValueError(f"expand: shape {input.shape} cannot become {given}. Only axes of size 1 can grow.")
    arguments.check_elements("expand", shape)
    return views.expand(input, shape)


def repeat(input: Tensor, *repeats: Size) -> Tensor:
    """A copy, tiled the given number of times along each axis. It may add leading ones."""
    times = star_integers("repeat", "repeats", repeats)
    if len(times) < input.ndim or min(times, default=0) < 0:
        raise ValueError(f"repeat: {times} does not fit shape {input.shape}. Pass a count from 0 up for each axis.")
    pairs = list(zip(times, (1,) * (len(times) - input.ndim) + input.shape, strict=True))
    shape = tuple(copies * size for copies, size in pairs)
    arguments.check_elements("repeat", shape)
    # Axes of size 1 are left out, to stay within the limit on rank.
    sizes = [each for copies, size in pairs for each in ((1, copies), (size, size)) if each[1] != 1]
    arguments.check_rank("repeat", len(sizes))
    tiles = views.expand(views.reshape(input, tuple(old for old, _ in sizes)), tuple(new for _, new in sizes))
    return views.reshape(views.contiguous(views.clone(tiles)), shape)


def _axis_to_cut(call: str, x: Tensor, dim: int) -> int:
    if not x.shape:
        raise ValueError(f"{call}: a 0-D tensor has no axis. Call unsqueeze(0) first.")
    return axis(call, dim, x.ndim)


def split(tensor: Tensor, split_size_or_sections: Size, dim: int = 0) -> tuple[Tensor, ...]:
    """Views along `dim`: of one size, where the last may be smaller, or of the listed sizes."""
    x, sections = as_tensor("split", "tensor", tensor), split_size_or_sections
    along = _axis_to_cut("split", x, dim)
    if isinstance(sections, Sequence):
        edges = list(accumulate((count("split", "each size", size) for size in sections), initial=0))
        if edges[-1] != x.shape[along]:
            raise ValueError(f"split: sizes {sections} must add up to the size of axis {along} of {x.shape}.")
    else:
        length = x.shape[along]
        size = count("split", "the size", sections, 1 if length else 0)
        edges = [*range(0, length, size), length] if length else [0, 0]
    return tuple(regions.narrow(x, along, slice(*part)) for part in pairwise(edges))


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views of one size along `dim`, where the last may be smaller."""
    x, chunks = as_tensor("chunk", "input", input), count("chunk", "chunks", chunks, 1)
    size = x.shape[_axis_to_cut("chunk", x, dim)]
    return split(x, -(-size // chunks) if size else [0] * chunks, dim)


def _joined(call: str, parts: list[Tensor], along: int) -> Tensor:
    def others(x: Tensor) -> tuple[int | Shape, ...]:
        return x.ndim, x.shape[:along], x.shape[along + 1 :]

    for at, part in enumerate(parts):
        check_same_device(call, "tensor 0", parts[0], f"tensor {at}", part)
        if others(part) != others(parts[0]):
            raise ValueError(
                f"{call}: tensor {at} is {part.shape}, but tensor 0 is {parts[0].shape}. Only axis {along} may differ."
            )
    dtype = dtypes.common((0, part.dtype) for part in parts)
    # As in PyTorch, the result is row-major unless all the parts agree on another order.
    plain = [at for at, part in enumerate(parts) if part.is_contiguous()]
    joined = regions.concatenate([views.cast(part, dtype) for part in parts], along, model=min(plain, default=0))
    return views.contiguous(joined) if plain else joined


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along an axis. As in PyTorch, one of shape (0,) is skipped."""
    parts = as_tensors("cat", "tensors", tensors)
    parts = [part for part in parts if part.shape != (0,)] or parts
    return _joined("cat", parts, _axis_to_cut("cat", parts[0], dim))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    parts = as_tensors("stack", "tensors", tensors)
    if len({part.shape for part in parts}) > 1:
        raise ValueError(
            f"stack: the shapes {sorted({part.shape for part in parts})} differ. Pass equal ones, or use cat."
        )
    along = axis("stack", dim, parts[0].ndim + 1)
    return views.contiguous(_joined("stack", [unsqueeze(part, along) for part in parts], along))

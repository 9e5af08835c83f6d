"""Shapes, new tensors, and the operators that rearrange elements."""

from collections.abc import Sequence
from math import ceil, prod

import numpy as np

from convdrop import _host
from convdrop._backend import HOST
from convdrop._core.dtypes import int64
from convdrop._core.layout import broadcast_shapes
from convdrop._creation import arange, zeros
from convdrop._functions import shapes
from convdrop._functions.arithmetic import where
from convdrop._ops import regions
from convdrop._tensor import Tensor
from convdrop.nn._functional import padding
from convdrop.onnx._operators.checks import axes_of, axis_of, checked_shape, chosen, require
from convdrop.onnx._operators.table import operator
from convdrop.onnx._types import HELD_IN

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _integers(values: object) -> Tensor:
    return Tensor._of(_host.share("Shape", "the shape", np.array(values, int64)))


operator("Identity", only_moves=True)(lambda x: x)
operator("Shape", only_shapes=True)(lambda x, *, start=0, end=None: _integers(x.shape[start:end]))
operator("Size", only_shapes=True)(lambda x: _integers(x.numel()))


@operator("ConstantOfShape", lists=["shape"], only_moves=True)
def constant_of_shape(shape: list[int], *, value: Tensor | None = None) -> Tensor:
    require(value is None or value.numel() == 1, "value must have one element.")
    element = zeros(()) if value is None else value.reshape(())
    return element._of(element.expand(checked_shape(shape))._array.row_major_copy())


@operator("Range", numbers=["start", "limit", "delta"], ignored=["stash_type"])
def progression(start: float, limit: float, delta: float, *, output_type: int) -> Tensor:
    require(delta, "delta must not be 0.")
    count = -((start - limit) // delta) if isinstance(delta, int) else ceil((limit - start) / delta)
    (length,) = checked_shape([max(int(count), 0)])
    return (arange(length).to(HELD_IN[output_type]) * delta) + start


def _diagonals(x: Tensor, device: object) -> Tensor:
    rows, columns = (arange(size, device=device) for size in checked_shape(x.shape[-2:]))
    return columns - rows.unsqueeze(1)


@operator("EyeLike", only_shapes=True, ignored=["dtype"])
def eye_like(x: Tensor, *, k: int) -> Tensor:
    require(x.ndim == 2, "the input must be a matrix.")
    return _diagonals(x, HOST.device) == k


@operator("Trilu", numbers=["k"], only_moves=True)
def trilu(x: Tensor, k: int | None = None, *, upper: int) -> Tensor:
    require(x.ndim >= 2, "the input must have at least 2 axes.")
    diagonals = _diagonals(x, x.device)
    return where(diagonals >= (k or 0) if upper else diagonals <= (k or 0), x, x.new_zeros(()))


@operator("Reshape", lists=["shape"], only_moves=True)
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    if 0 in shape and not allowzero:
        require(0 not in shape[x.ndim :], "a 0 in the shape stands for an axis that the input lacks.")
        shape = [size or x.shape[at] for at, size in enumerate(shape)]
    if not x.numel():
        checked_shape([size for size in shape if size != -1])
    return shapes.reshape(x, shape)


@operator("Flatten", only_moves=True)
def flatten(x: Tensor, *, axis: int) -> Tensor:
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range.")
    return shapes.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator("Squeeze", lists=["axes"], only_moves=True)
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    named = axes_of(axes, x.ndim) if axes else [at for at, size in enumerate(x.shape) if size == 1]
    require(all(x.shape[at] == 1 for at in named), "only axes of size 1 can be removed.")
    return shapes.without_axes("Squeeze", x, tuple(named), False)


@operator("Unsqueeze", lists=["axes"], only_moves=True)
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    shape = list(x.shape)
    for at in sorted(axes_of(axes, x.ndim + len(axes))):
        shape.insert(at, 1)
    return shapes.reshape(x, shape)


@operator("Transpose", only_moves=True)
def transpose(x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    return shapes.permute(x, perm or list(range(x.ndim))[::-1])


@operator("Expand", lists=["shape"], only_moves=True)
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return shapes.expand(x, checked_shape(broadcast_shapes("Expand", x.shape, tuple(shape))))


@operator("Tile", lists=["repeats"], only_moves=True)
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    require(len(repeats) == x.ndim, "repeats needs one count for each axis.")
    checked_shape([size * count for size, count in zip(x.shape, repeats, strict=True)])
    return shapes.repeat(x, repeats)


@operator("Concat", only_moves=True)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return shapes.cat(parts, axis)


@operator("Split", lists=["split"], only_moves=True)
def split_into(
    x: Tensor, split: list[int] | None = None, *, axis: int, outputs: int, num_outputs: int | None = None
) -> Sequence[Tensor]:
    length = x.shape[axis_of(axis, x.ndim)]
    if not split:
        require(num_outputs == outputs or not length % outputs, f"{length} cannot be cut into {outputs} equal parts.")
        size = -(-length // outputs)
        split = [max(min(size, length - at * size), 0) for at in range(outputs)]
    require(len(split) == outputs and num_outputs in (None, outputs), f"the node has {outputs} outputs.")
    return shapes.split(x, split, axis)


@operator("Slice", lists=["starts", "ends", "axes", "steps"], only_moves=True)
def slice_of(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    named, steps = axes_of(axes or range(len(starts)), x.ndim), steps or [1] * len(starts)
    require(len(starts) == len(ends) == len(named) == len(steps), "starts, ends, axes and steps must be equally long.")
    items = [slice(None)] * x.ndim
    for at, start, end, step in zip(named, starts, ends, steps, strict=True):
        # Going backwards from before the first element, Python would take nothing, and ONNX takes that one.
        items[at] = slice(max(start, -x.shape[at]), end, step)
    return regions.index(x, items)


@operator("Pad", lists=["pads", "axes"], numbers=["value"], only_moves=True)
def pad(x: Tensor, pads: list[int], value: float | None = None, axes: list[int] | None = None, *, mode: str) -> Tensor:
    named = range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    require(len(pads) == 2 * len(named), "pads needs two widths for each axis.")
    pairs = dict(zip(named, zip(pads, pads[len(named) :], strict=False), strict=True))
    widths = [width for at in reversed(range(x.ndim)) for width in pairs.get(at, (0, 0))]
    checked_shape([size + sum(pairs.get(at, ())) for at, size in enumerate(x.shape)])
    mode = chosen("mode", mode, _PAD_MODES)
    return padding.pad(x, widths, mode, value if mode == "constant" else None) if any(widths) else x


@operator("CenterCropPad", lists=["shape"], only_moves=True)
def center_crop_pad(x: Tensor, shape: list[int], *, axes: list[int] | None = None) -> Tensor:
    named = axes_of(axes or range(x.ndim), x.ndim)
    require(len(shape) == len(named), "shape needs one size for each axis.")
    growths = [size - x.shape[at] for at, size in zip(named, shape, strict=True)]
    before = [growth // 2 if growth > 0 else -(-growth // 2) for growth in growths]
    after = [growth - width for growth, width in zip(growths, before, strict=True)]
    return pad(x, [*before, *after], None, named, mode="constant")


@operator("DepthToSpace", only_moves=True)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require(x.ndim == 4 and blocksize > 0, "it takes (N, C, H, W) and a positive blocksize.")
    (batch, channels, height, width), block = x.shape, (blocksize, blocksize)
    depth = channels // blocksize**2
    if chosen("mode", mode, ["DCR", "CRD"]) == "DCR":
        blocks = x.reshape(batch, *block, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, *block, height, width).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@operator("SpaceToDepth", only_moves=True)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require(x.ndim == 4 and blocksize > 0, "it takes (N, C, H, W) and a positive blocksize.")
    batch, channels, height, width = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    order = chosen("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize).permute(order)
    return blocks.reshape(batch, channels * blocksize**2, height, width)

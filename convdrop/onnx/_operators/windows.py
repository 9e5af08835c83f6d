"""The attributes that convolutions and poolings share."""

from collections.abc import Sequence
from typing import NamedTuple

from convdrop._core.arguments import LARGEST_ARGUMENT
from convdrop._tensor import Tensor
from convdrop.onnx._operators.checks import chosen, require

Sizes = Sequence[int]
# The values of `auto_pad` that leave the padding to `pads`.
EXPLICIT_PADS = ("NOTSET", "")


class Axis(NamedTuple):
    length: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def sharing(self, total: int, auto_pad: str) -> "Axis":
        """With this much padding in all. SAME_UPPER puts the odd element last."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)


def per_axis(name: str, values: Sizes, count: int, least: int) -> Sizes:
    """`least` is also the default."""
    fits = not values or (len(values) == count and least <= min(values) <= max(values) <= LARGEST_ARGUMENT)
    require(fits, f"{name}={list(values)} must be {count} numbers from {least} to {LARGEST_ARGUMENT}.")
    return values or [least] * count


def axes_given(x: Tensor, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str) -> list[Axis]:
    rank = x.ndim - 2
    require(1 <= rank <= 3 and len(kernel) == rank, "the input must be (N, C) and the 1 to 3 axes of the kernel.")
    is_given = chosen("auto_pad", auto_pad, [*EXPLICIT_PADS, "VALID", "SAME_UPPER", "SAME_LOWER"]) in EXPLICIT_PADS
    pads = per_axis("pads", pads if is_given else (), 2 * rank, 0)
    named = (("kernel_shape", kernel), ("strides", strides), ("dilations", dilations))
    columns = [per_axis(name, values, rank, 1) for name, values in named]
    return [Axis(*row) for row in zip(x.shape[2:], *columns, pads[:rank], pads[rank:], strict=True)]


def sliding_axes(x: Tensor, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str) -> list[Axis]:
    axes = axes_given(x, kernel, strides, dilations, pads, auto_pad)
    if not auto_pad.startswith("SAME"):
        return axes
    return [each.sharing(max(each.span - 1 - (each.length - 1) % each.stride, 0), auto_pad) for each in axes]

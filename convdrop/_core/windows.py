"""The validated windows of a pooling. Every error about its shapes and arguments starts here."""

from functools import lru_cache
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convdrop._core.arguments import per_axis
from convdrop._core.layout import Shape


class Span(NamedTuple):
    """What each target reads on one axis of a pooling: the struct of include/pooling.h."""

    scale: int
    begin: int
    end: int
    divisor: int
    step: int


WHOLE_AXIS = Span(1, 0, 1, 1, 1)


class Windows(NamedTuple):
    input_size: Shape
    output_size: Shape
    reads: tuple[Span, ...]  # on each axis, the inputs of an output
    covers: tuple[Span, ...]  # the outputs whose window reaches across an input

    @property
    def adjoint(self) -> "Windows":
        return Windows(self.output_size, self.input_size, self.covers, self.reads)

    @property
    def longest(self) -> int:
        """The most inputs that a window spans, if each axis is cut to the input's size."""
        return prod(map(_longest, self.reads, self.input_size))


def _longest(span: Span, size: int) -> int:
    # A start is rounded down by a remainder that steps through the multiples of this.
    common = gcd(span.scale, span.divisor)
    remainder = span.divisor - common + span.begin % common
    return min(size, (remainder + span.end - span.begin) // span.divisor)


def check_input(call: str, shape: Shape, rank: int) -> Shape:
    """Returns the spatial sizes."""
    if len(shape) not in (rank + 1, rank + 2) or 0 in shape[-rank:]:
        axes = ", ".join("L" if rank == 1 else "DHW"[-rank:])
        raise ValueError(f"{call}: input has shape {shape}. Pass (N, C, {axes}) or (C, {axes}), with no empty {axes}.")
    return shape[-rank:]


@lru_cache(maxsize=1024)
def sliding(
    call: str, size: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool
) -> Windows:
    kernel = per_axis(call, "kernel_size", kernel, len(size), 1)
    stride = per_axis(call, "stride", stride or kernel, len(size), 1)
    padding = per_axis(call, "padding", padding, len(size), 0)
    dilation = per_axis(call, "dilation", dilation, len(size), 1)
    counts, reads, covers = [], [], []
    for length, taps, step, side, gap in zip(size, kernel, stride, padding, dilation, strict=True):
        if 2 * side > taps:
            raise ValueError(f"{call}: padding={padding} is more than half of kernel_size={kernel}. Pad less.")
        span = (taps - 1) * gap + 1
        count = (length + 2 * side - span + (step - 1) * ceil_mode) // step + 1
        count -= (count - 1) * step >= length + side
        # A dilated window can step right over a short input.
        if count < 1 or (gap > length and any((at * step - side) % gap >= length for at in range(count))):
            raise ValueError(
                f"{call}: kernel_size={kernel} with dilation={dilation} and padding={padding} does not fit an input "
                f"of size {size}. Use a smaller kernel or dilation."
            )
        counts.append(count)
        reads.append(Span(step, -side, span - side, 1, gap))
        covers.append(Span(1, side - span + step, side + step, step, 1))
    return Windows(size, tuple(counts), tuple(reads), tuple(covers))


def adaptive(call: str, size: Shape, output_size: Shape) -> Windows:
    output_size = per_axis(call, "output_size", output_size, len(size), 1)
    reads, covers = (
        tuple(Span(a, 0, a + b - 1, b, 1) for a, b in zip(*pair, strict=True))
        for pair in ((size, output_size), (output_size, size))
    )
    return Windows(size, output_size, reads, covers)


Counts = int | NDArray[Any]

# An array of counts is as large as a plane of the output, so the cache is bounded in bytes as well as in entries.
_MOST_COUNTS, _MOST_COUNT_BYTES = 64, 8 << 20
_counts: dict[tuple[Windows, bool], Counts] = {}


def element_counts(windows: Windows, with_padding: bool) -> Counts:
    """What an average divides by: one number if it is the same for every window."""
    counts = _counts.get((windows, with_padding))
    if counts is None:
        counts = _count_elements(windows, with_padding)
        sizes = [getattr(each, "nbytes", 0) for each in (counts, *_counts.copy().values())]
        if sizes[0] <= _MOST_COUNT_BYTES:
            if len(sizes) > _MOST_COUNTS or sum(sizes) > _MOST_COUNT_BYTES:
                _counts.clear()
            _counts[windows, with_padding] = counts
    return counts


def _count_elements(windows: Windows, with_padding: bool) -> Counts:
    counts = []
    for length, outputs, span in zip(windows.input_size, windows.output_size, windows.reads, strict=True):
        starts, margin = np.arange(outputs) * span.scale, -span.begin * with_padding
        first, end = (np.clip((starts + edge) // span.divisor, -margin, length + margin) for edge in span[1:3])
        counts.append(end - first if np.ptp(end - first) else (end - first)[:1])
    product: Any = prod(np.ix_(*counts))
    return int(product.item()) if product.size == 1 else product.astype(np.min_scalar_type(product.max()))

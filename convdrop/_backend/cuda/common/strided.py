"""The fields of the structs in gpu/common/strided.cu: divisors and loop nests."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from convdrop._backend.cuda.launch import INT32_LIMIT, Fields
from convdrop._core.counts import ceil_div
from convdrop._core.layout import MAX_RANK, Shape, Strides


def divisors(*values: int, bits: int = 64) -> Fields:
    """A `Divisor` for each value or, with 32 bits, a `SmallDivisor`."""
    fields: list[int] = []
    for value in values:
        shift = (value - 1).bit_length()
        fields += value, (((1 << shift) - value) << bits) // value + 1, shift
    return tuple(fields)


def small_divisors(*values: int) -> Fields:
    return divisors(*values, bits=32)


class ThreadLoop(NamedTuple):
    size: int
    strides: Strides  # one for each operand


def loops_over(shape: Shape, strides: Sequence[Strides], axes: Iterable[int]) -> list[ThreadLoop]:
    """The fewest loops that visit `axes`. Both lists start with the innermost."""
    loops: list[ThreadLoop] = []
    for axis in axes:
        steps = tuple([each[axis] for each in strides])
        if loops and all(step == loops[-1].size * inner for step, inner in zip(steps, loops[-1].strides, strict=True)):
            loops[-1] = ThreadLoop(loops[-1].size * shape[axis], loops[-1].strides)
        elif shape[axis] > 1:
            loops.append(ThreadLoop(shape[axis], steps))
    return loops or [ThreadLoop(1, (0,) * len(strides))]


def loops_in_memory_order(shape: Shape, strides: Sequence[Strides]) -> list[ThreadLoop]:
    """Neighbouring threads then touch neighbouring elements of the first operand."""
    return loops_over(shape, strides, sorted(range(len(shape)), key=lambda axis: abs(strides[0][axis])))


def reduction_axes(shape: Shape, strides: Strides) -> tuple[list[int], list[int]]:
    """For a result with this layout: the kept axes in its memory's order, and the reduced ones, innermost first."""
    inward = range(len(shape) - 1, -1, -1)
    kept = sorted((axis for axis in inward if shape[axis] > 1), key=strides.__getitem__)
    return kept, [axis for axis in inward if shape[axis] == 1]


def padded_loops(loops: Sequence[ThreadLoop], rank: int) -> list[ThreadLoop]:
    """Filled up with outer loops of size 1, for a kernel whose nest has a fixed rank."""
    return [*loops, *[ThreadLoop(1, (0,) * len(loops[0].strides))] * (rank - len(loops))]


def volume(loops: Iterable[ThreadLoop]) -> int:
    return prod(loop.size for loop in loops)


def is_small(loops: Sequence[ThreadLoop]) -> bool:
    """Whether 32 bits hold every index and offset, up to the end of the last quad."""
    reaches = [[(loop.size + 3) * abs(stride) for stride in loop.strides] for loop in loops]
    return max(volume(loops) + 3, *map(sum, zip(*reaches, strict=True))) < INT32_LIMIT


def nest(loops: Sequence[ThreadLoop], operands: int) -> Fields:
    """A `ThreadNest`."""
    loops = [loop for loop in loops if loop.size > 1]
    axes = [field for loop in loops for field in (*divisors(loop.size), *loop.strides)]
    return volume(loops), len(loops), *axes, *(0,) * ((MAX_RANK - len(loops)) * (3 + operands))


def quad_axis(loop: ThreadLoop) -> Fields:
    """A `QuadAxis`."""
    return loop.size, *divisors(ceil_div(loop.size, 4)), *loop.strides

"""A launch that is planned once for a layout, and the structs of gpu/strided.cu that go into it."""

import struct
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from convdrop._backend.cuda.source import THREADS
from convdrop._backend.cuda.tiles import ceil_div
from convdrop._core.layout import MAX_RANK, Shape, Strides

Fields = tuple[int, ...]


class Launch(NamedTuple):
    """A parameter struct starts with what changes from call to call, such as addresses. `fixed` is the rest."""

    module: str
    kernel: str
    blocks: int
    threads: int
    fixed: bytes


def words(*fields: int) -> bytes:
    """Modulo 2^64, so that a field may be signed or unsigned."""
    return struct.pack(f"{len(fields)}Q", *[field & 0xFFFF_FFFF_FFFF_FFFF for field in fields])


def over_threads(module: str, kernel: str, count: int, *fixed: int) -> Launch:
    return Launch(module, kernel, ceil_div(count, THREADS), THREADS, words(*fixed))


def divisors(*values: int) -> Fields:
    fields: list[int] = []
    for value in values:
        shift = (value - 1).bit_length()
        fields += value, (((1 << shift) - value) << 64) // value + 1, shift
    return tuple(fields)


class Loop(NamedTuple):
    size: int
    strides: Strides  # one for each operand


def loops_over(shape: Shape, strides: Sequence[Strides], axes: Iterable[int]) -> list[Loop]:
    """The fewest loops that visit `axes`. Both lists start with the innermost."""
    loops: list[Loop] = []
    for axis in axes:
        steps = tuple([each[axis] for each in strides])
        if loops and all(step == loops[-1].size * inner for step, inner in zip(steps, loops[-1].strides, strict=True)):
            loops[-1] = Loop(loops[-1].size * shape[axis], loops[-1].strides)
        elif shape[axis] > 1:
            loops.append(Loop(shape[axis], steps))
    return loops or [Loop(1, (0,) * len(strides))]


def loops_in_memory_order(shape: Shape, strides: Sequence[Strides]) -> list[Loop]:
    """Neighbouring threads then touch neighbouring elements of the first operand."""
    return loops_over(shape, strides, sorted(range(len(shape)), key=lambda axis: abs(strides[0][axis])))


def volume(loops: Iterable[Loop]) -> int:
    return prod(loop.size for loop in loops)


def nest(loops: Sequence[Loop], operands: int) -> Fields:
    loops = [loop for loop in loops if loop.size > 1]
    axes = [field for loop in loops for field in (*divisors(loop.size), *loop.strides)]
    return volume(loops), len(loops), *axes, *(0,) * ((MAX_RANK - len(loops)) * (3 + operands))


def quad_axis(loop: Loop) -> Fields:
    return loop.size, *divisors(ceil_div(loop.size, 4)), *loop.strides

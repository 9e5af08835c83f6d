"""The launches of a primitive or of a whole Program, planned before the addresses of their operands are known."""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from convdrop._backend.cuda.launch import Launch, words
from convdrop._backend.cuda.queue import Queue
from convdrop._core.counts import round_up
from convdrop._core.dtypes import DType
from convdrop._core.layout import Shape, Strides, broadcast_strides, dense_strides
from convdrop._native.launches import Launches

SCRATCH, ABSOLUTE = -1, -2
VECTOR_BYTES = 16
_SCRATCH_UNIT = 256


@dataclass(frozen=True, slots=True)
class Pointer:
    """`offset` bytes past one of a run's values, which lies `misalignment` bytes past the start of a vector."""

    slot: int
    offset: int = 0
    misalignment: int = 0

    def __add__(self, offset: int) -> "Pointer":
        return Pointer(self.slot, self.offset + offset, self.misalignment)

    @property
    def starts_a_vector(self) -> bool:
        return (self.misalignment + self.offset) % VECTOR_BYTES == 0


class Number(float):
    """A float that is one of a run's values. A planner passes it on, and does not look at it."""

    slot: int


def as_real(number: float) -> float:
    """As `float`, except that a Number stays one of the run's values."""
    return number if isinstance(number, float) else float(number)


class DeviceOperand(NamedTuple):
    address: Pointer
    shape: Shape
    strides: Strides
    dtype: DType
    # For a constant: what has been packed from its memory. It lasts as long as that does.
    packings: dict[Hashable, Any] | None = None

    def strides_over(self, shape: Shape) -> Strides:
        return broadcast_strides(self.shape, self.strides, shape)


# A word of a kernel's parameters. A float is a double.
Field = int | float | Pointer


# As `Launches` takes them. They are plain tuples, because dropout is planned again on every call.
_Patch = tuple[int, int, int]  # a word of the parameters, and the slot and offset of the value that a run puts there
_PackedLaunch = tuple[int, int, int, bytes, list[_Patch]]  # function, blocks, threads, parameters, patches


class Extent(NamedTuple):
    """The bytes from `low` to `high` past the value in `slot`."""

    slot: int
    low: int
    high: int
    is_written: bool


def address_or_null(operand: DeviceOperand | None) -> Field:
    return 0 if operand is None else operand.address


def strides_or_zeros(operand: DeviceOperand | None, shape: Shape) -> Strides:
    return (0,) * len(shape) if operand is None else operand.strides_over(shape)


def symbolic(arguments: Sequence[Any], values: list[Any]) -> tuple[Any, ...]:
    """A primitive's arguments as a planner takes them. `values` gains their addresses and floats."""
    found: list[Any] = []
    for argument in arguments:
        if type(argument) is tuple or type(argument) is list:
            argument = symbolic(argument, values)
        elif isinstance(argument, float):
            argument = Number(argument)
            argument.slot = len(values)
            values.append(argument)
        elif hasattr(argument, "address"):
            pointer = Pointer(len(values), 0, argument.address % VECTOR_BYTES)
            values.append(argument.address)
            argument = DeviceOperand(pointer, argument.shape, argument.strides, argument.dtype)
        found.append(argument)
    return tuple(found)


def grid_starts(blocks: int, limit: int) -> Sequence[int]:
    """The first block of each launch. Tests replace it, to run only the end of a huge grid."""
    return range(0, blocks, limit)


class Plan:
    """Launches run in the order in which they are added. The first `reserved` bytes of scratch are the caller's."""

    def __init__(self, queue: Queue, reserved: int = 0) -> None:
        self.queue, self.budget, self.multiprocessors = queue, queue.budget, queue.context.multiprocessors
        self.kernels: list[str] = []
        self.packed_bytes = 0
        # False if a planner has looked at a Number.
        self.is_reusable = True
        # The launches are right only if no written extent overlaps another. A run checks that, and may decline.
        self.extents: list[Extent] = []
        self._launches: list[_PackedLaunch] = []
        self._top = self._scratch_bytes = reserved

    def add(self, launch: Launch, dtype: DType, *changing: Field) -> None:
        """`changing` is the start of the kernel's parameter struct. Word 0, before it, is the first block's number."""
        parts, patches = [], []
        for word, field in enumerate(changing, 1):
            if isinstance(field, Pointer):
                parts.append(words(field.offset))
                if field.slot != ABSOLUTE:
                    patches.append((word, field.slot, field.offset))
            elif isinstance(field, float):
                parts.append(struct.pack("d", field))
                if isinstance(field, Number):
                    patches.append((word, field.slot, 0))
            else:
                parts.append(words(field))
        function, limit = self.queue.function(launch.module, launch.kernel, dtype), self.budget.grid
        for first in grid_starts(launch.blocks, limit):
            parameters = b"".join([words(first), *parts, launch.fixed])
            self._launches.append((function, min(launch.blocks - first, limit), launch.threads, parameters, patches))
            self.kernels.append(launch.kernel)

    def scratch(self, size: int) -> Pointer:
        start = round_up(self._top, _SCRATCH_UNIT)
        self._top = start + size
        self._scratch_bytes = max(self._scratch_bytes, self._top)
        return Pointer(SCRATCH, start)

    def temporary(self, dtype: DType, shape: Shape, strides: Strides | None = None) -> DeviceOperand:
        """`strides` must be dense; the default is row-major."""
        size = prod(shape) * dtype.itemsize
        return DeviceOperand(self.scratch(size), shape, dense_strides(shape) if strides is None else strides, dtype)

    @contextmanager
    def borrowing_scratch(self) -> Iterator[None]:
        """Scratch that is taken in this block is free for the launches after it."""
        top = self._top
        yield
        self._top = top

    def packed(
        self, weight: DeviceOperand, how: Hashable, size: int, pack: Callable[["Plan", Pointer], None]
    ) -> Pointer:
        """The bytes that `pack` fills from a weight: now if that is a constant, or else on each run."""
        if weight.packings is None:
            pack(self, pointer := self.scratch(size))
            return pointer
        key = how, weight.address, weight.shape, weight.strides, weight.dtype.str
        if key not in weight.packings:
            memory, at_once = self.queue.pool.allocate(size), Plan(self.queue)
            pack(at_once, Pointer(ABSOLUTE, memory.address))
            at_once.launches(0)()
            weight.packings.setdefault(key, memory)  # another thread's plan may already use its own
        self.packed_bytes += size
        return Pointer(ABSOLUTE, weight.packings[key].address)

    def launches(self, value_count: int, replays: bool = False) -> Launches:
        return Launches(self.queue, self._launches, value_count, self._scratch_bytes, self.extents, replays)

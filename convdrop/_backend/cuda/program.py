"""A Program on a GPU: one list of prepared launches, which is replayed through a CUDA graph."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from convdrop._backend.cuda.bound import Bound
from convdrop._backend.cuda.ops import chain
from convdrop._backend.cuda.plan import ABSOLUTE, SCRATCH, VECTOR_BYTES, DeviceOperand, Plan, Pointer
from convdrop._backend.cuda.planners import PLANNERS
from convdrop._backend.cuda.queue import Queue
from convdrop._core.layout import dense_strides
from convdrop._native import program
from convdrop._native.launches import Launches
from convdrop._native.primitive import Primitive

_FEWEST_REPLAYED = 4  # launches: a CUDA graph of fewer would save less than its upkeep costs
_MOST_VARIANTS = 8
_SLOTS = {program.ARENA: SCRATCH, program.ABSOLUTE: ABSOLUTE}


# The CPU's primitive, and its arguments with a Bound for each operand.
Step = tuple[Primitive[...], tuple[Any, ...]]


class _IndexCheck(NamedTuple):
    step: Callable[[int], None]  # the CPU's, which takes the indices' address
    offset: int  # among the checked bytes


class _Variant(NamedTuple):
    """A Program's launches for one alignment of its operands."""

    launches: Launches
    kernels: list[list[str]]  # of each step
    packed_bytes: int
    checks: list[_IndexCheck]
    checked_bytes: int


def _placed(value: Any, misalignments: Sequence[int]) -> Any:
    """With a DeviceOperand for each Bound."""
    if type(value) is tuple:
        return tuple([_placed(each, misalignments) for each in value])
    if type(value) is not Bound:
        return value
    slot, offset = value.slot, value.offset
    pointer = Pointer(_SLOTS[slot], offset) if slot < 0 else Pointer(slot, offset, misalignments[slot])
    return DeviceOperand(pointer, value.shape, value.strides, value.dtype, value.packings)


def _copied(plan: Plan, operand: DeviceOperand, target: Pointer) -> DeviceOperand:
    copy = DeviceOperand(target, operand.shape, dense_strides(operand.shape), operand.dtype)
    chain.operator(plan, "copy", operand.dtype, copy, [operand])
    return copy


class CudaProgram:
    """`kept` holds on to the constants.

    Kernels are chosen by their operands' alignment too, so a call with another alignment is planned again.
    Indices that need a check are copied aside, and the host checks them once the call is done.
    """

    def __init__(self, queue: Queue, steps: Sequence[Step], operands: int, arena_bytes: int, kept: object) -> None:
        self._queue, self._steps, self._arena_bytes, self._kept = queue, steps, arena_bytes, kept
        self._variants: dict[tuple[int, ...], _Variant] = {}
        aligned = self._variant((0,) * operands)
        self.kernels, self.packed_bytes = aligned.kernels, aligned.packed_bytes
        self.scratch_bytes, self._size = aligned.launches.scratch_bytes, sys.getsizeof(aligned.launches)

    def _variant(self, addresses: Sequence[int]) -> _Variant:
        misalignments = tuple([address % VECTOR_BYTES for address in addresses])
        variant = self._variants.get(misalignments)
        if variant is None:
            variant = self._planned(misalignments)
            # The dict is replaced and never changed, so a reader needs no lock.
            self._variants = dict([*self._variants.items(), (misalignments, variant)][-_MOST_VARIANTS:])
        return variant

    def _planned(self, misalignments: Sequence[int]) -> _Variant:
        plan = Plan(self._queue, self._arena_bytes)
        kernels, checks, checked_bytes = [], [], 0
        for primitive, bound in self._steps:
            before, arguments = len(plan.kernels), _placed(bound, misalignments)
            with plan.borrowing_scratch():
                if primitive.name == "check_indices":
                    indices, *others = arguments
                    # A call passes the memory for these copies after its operands.
                    copy = _copied(plan, indices, Pointer(len(misalignments), checked_bytes))
                    check = primitive.prepare(copy, *others)
                    assert check is not None, "the CPU never declines to check indices"
                    checks.append(_IndexCheck(check, checked_bytes))
                    checked_bytes += prod(copy.shape) * copy.dtype.itemsize
                else:
                    is_declined = PLANNERS[primitive.name](plan, *arguments) is False
                    assert not is_declined, "a node is only recorded, or rewritten, in a form that its primitive takes"
            kernels.append(plan.kernels[before:])
        launches = plan.launches(len(misalignments) + 1, replays=len(plan.kernels) >= _FEWEST_REPLAYED)
        return _Variant(launches, kernels, plan.packed_bytes, checks, checked_bytes)

    def __call__(self, *addresses: int) -> None:
        launches, _, _, checks, size = self._variant(addresses)
        if not checks:
            launches(*addresses, 0)
            return
        aside, on_host = self._queue.pool.allocate(size), (ctypes.c_char * size)()
        launches(*addresses, aside.address)
        self._queue.copy("DtoH", ctypes.addressof(on_host), aside.address, size)
        for check, offset in checks:
            check(ctypes.addressof(on_host) + offset)

    def timed(self, *addresses: int) -> list[int]:
        """Runs it on the default stream, and gives the nanoseconds that each step took there."""
        launches, kernels, _, _, size = self._variant(addresses)
        aside = self._queue.pool.allocate(size)
        with self._queue.context:
            events = [self._queue.context.pycuda.Event() for _ in range(launches.count + 1)]
            launches.stepwise((*addresses, aside.address), lambda index: events[index].record())
            events[-1].synchronize()
            times = iter([end.time_since(start) for start, end in pairwise(events)])
            del events[:]
        return [round(1e6 * sum([next(times) for _ in step])) for step in kernels]

    def __sizeof__(self) -> int:
        return self._size

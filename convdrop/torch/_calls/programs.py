"""Routed calls on the CPU as cached Programs. See convdrop/_program/calls.py."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from convdrop._array import Array
from convdrop._backend import HOST, Key, Keys, RoutedProgram, cache
from convdrop._backend.protocol import Operand
from convdrop._core.layout import Shape, Strides
from convdrop._freeze.memory import byte_extent
from convdrop._program import calls
from convdrop._program.build import Executable
from convdrop._program.graph import View
from convdrop.torch import _compat
from convdrop.torch._crossing import DTYPES, PLAIN, SMALLEST_POOLED, TORCH_DTYPES, pooled_tensor

# What a call depends on besides its tensors: something to compare with `==`, and plain values.
Signature = tuple[Hashable, Any]
Tensors = list[Any]
# For a recorded call: from its tensors and what its program gave, the results in PyTorch's graph.
Join = Callable[[Tensors, Tensors], Tensors]

_KEYS = Keys(PLAIN, torch.dtype)


class Cached(NamedTuple):
    program: RoutedProgram
    join: Join | None
    held_bytes: int

    def run(self, tensors: Tensors) -> Tensors | None:
        """The results, or None if nothing was done."""
        played = self.program.run(tensors, self.join is not None)
        return played if played is None or self.join is None else self.join(tensors, played)


def key_of(signature: Signature | None, tensors: Sequence[torch.Tensor], is_recorded: bool) -> Key | None:
    return signature and _KEYS.of_operands(*signature, tensors, is_recorded)


def find(key: Key | None) -> Cached | None:
    found = key and cache.find(key)
    return found if type(found) is Cached else None


def keep(
    key: Key,
    trace: calls.CallTrace,
    inputs: Sequence[Array],
    results: Sequence[Array | None],
    join: Join | None = None,
) -> None:
    executable = trace.executable([each for each in results if each is not None])
    program = executable and routed_program(executable, inputs, [each is not None for each in results])
    if executable and program:
        calls.keep(key, Cached(program, join, executable.held_bytes), executable.held_bytes)


def _is_whole(inputs: Sequence[Operand], place: int, view: View) -> bool:
    if place < len(inputs):
        return (view.offset, view.shape, view.strides) == (0, inputs[place].shape, inputs[place].strides)
    return view.size > 0 and min(view.strides, default=0) >= 0 and view.byte_range() == (0, view.slot.size)


def routed_program(executable: Executable, inputs: Sequence[Operand], present: Sequence[bool]) -> RoutedProgram | None:
    """None if a result is anything but a whole new tensor, or an operand. Results not `present` are None."""
    new = [view for place, view in executable.results if place >= len(inputs)]
    if len(new) != len(executable.allocations) or not all(_is_whole(inputs, *each) for each in executable.results):
        return None
    found = iter(executable.results)
    places = [next(found).place if each else None for each in present]
    # Only results that wait for no backward pass come from convdrop's pool: see `backend_of`.
    allocations: list[Any] = [
        (
            _compat.empty_strided,
            _compat.empty_strided if slot.size < SMALLEST_POOLED else _Pooled(slot.size),
            (shape, strides, TORCH_DTYPES[dtype]),
        )
        for slot, _, shape, strides, dtype in new
    ]
    extents = [byte_extent((each.shape, each.strides, each.dtype)) for each in inputs]
    return RoutedProgram(executable.program, allocations, places, executable.written, extents, _compat.note_writes)


class _Pooled(NamedTuple):
    size: int

    def __call__(self, shape: Shape, strides: Strides, dtype: torch.dtype) -> torch.Tensor:
        memory: Any = HOST.allocate(self.size)
        return pooled_tensor(np.ndarray(shape, DTYPES[dtype], memory, 0, [each * dtype.itemsize for each in strides]))

"""Routed calls on the CPU as cached Programs. See convdrop/_program/calls.py."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from convdrop._array import Array
from convdrop._backend import HOST, Key, Step, active_trace, cache
from convdrop._core.layout import strides_like
from convdrop._program import calls
from convdrop._program.build import Executable
from convdrop._program.graph import View
from convdrop.torch._crossing import SMALLEST_POOLED, TORCH_DTYPES, pooled_tensor

# What a call depends on besides its tensors: something to compare with `==`, and plain values.
Signature = tuple[Hashable, Any]


class RoutedProgram(NamedTuple):
    """With a `tape`, what that saves follows the results."""

    program: Step
    allocations: list[View]  # the result that fills each
    places: list[int | None]  # of each result, among the tensors and then the allocations
    written: list[int]
    extents: list[tuple[int, int]]  # of each tensor, in bytes from its first element
    tape: Any

    def run(self, tensors: Sequence[torch.Tensor], lasting: bool) -> list[Any] | None:
        """The results, or None if nothing was done. For `lasting`, see `backend_of`."""
        try:
            addresses = [tensor.data_ptr() for tensor in tensors]
        except RuntimeError:
            return None
        if not all(addresses) or (self.written and len(addresses) > 1 and self._overwrites_an_operand(addresses)):
            return None
        held = list(tensors)
        for slot, _, shape, strides, dtype in self.allocations:
            if lasting or slot.size < SMALLEST_POOLED:
                held.append(torch.empty_strided(shape, strides, dtype=TORCH_DTYPES[dtype], device="cpu"))
            else:
                memory: Any = HOST.allocate(slot.size)
                held.append(
                    pooled_tensor(np.ndarray(shape, dtype, memory, 0, [each * dtype.itemsize for each in strides]))
                )
            addresses.append(held[-1].data_ptr())
        for at in self.written:
            torch.autograd.graph.increment_version(tensors[at])
        self.program(*addresses)
        return [None if place is None else held[place] for place in self.places]

    def _overwrites_an_operand(self, addresses: Sequence[int]) -> bool:
        spans = [(address + low, address + high) for address, (low, high) in zip(addresses, self.extents, strict=True)]
        return any(
            at != other and spans[at][0] < high and low < spans[at][1]
            for at in self.written
            for other, (low, high) in enumerate(spans)
        )


def key_of(
    signature: Signature | None, tensors: Sequence[torch.Tensor], needs: Sequence[bool] | None = None
) -> Key | None:
    """`needs` says which tensors require a gradient, in a call that is recorded."""
    if signature is None or active_trace() is not None:
        return None
    subject = signature[0], *[tensor.dtype for tensor in tensors]
    return cache.key_of(subject, signature[1], needs, [(tensor.shape, tensor.stride()) for tensor in tensors])


def program_of(key: Key | None) -> RoutedProgram | None:
    found = key and cache.find(key)
    return found if type(found) is RoutedProgram else None


def keep(
    key: Key, trace: calls.CallTrace, inputs: Sequence[Array], results: Sequence[Array | None], tape: Any = None
) -> None:
    """Unless a result is anything but a whole new tensor, or an operand that was overwritten."""
    executable = trace.executable([each for each in results if each is not None])
    if executable is None or not all(_is_whole(executable, inputs, *each) for each in executable.results):
        return
    places = [place for place, _ in executable.results]
    if len(set(places)) == len(places):
        allocations = [view for place, view in executable.results if place >= len(inputs)]
        extents = [(each.byte_range()[0] - each.address, each.byte_range()[1] - each.address) for each in inputs]
        by_result = [None if each is None else places.pop(0) for each in results]
        routed = RoutedProgram(executable.program, allocations, by_result, executable.written, extents, tape)
        calls.keep(key, routed, executable)


def _is_whole(executable: Executable, inputs: Sequence[Array], place: int, view: View) -> bool:
    if place < len(inputs):
        is_same = (view.offset, view.shape, view.strides) == (0, inputs[place].shape, inputs[place].strides)
        return is_same and place in executable.written
    is_dense = strides_like(view.shape, view.shape, view.strides) == view.strides
    return is_dense and not view.offset and 0 < view.size * view.dtype.itemsize == view.slot.size

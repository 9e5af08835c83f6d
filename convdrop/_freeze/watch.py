"""The trace of one call of a model, and its refusals."""

import contextlib
import gc
import inspect
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from weakref import ref

from convdrop._backend import HOST, Primitive
from convdrop._backend.protocol import Backend, Operand
from convdrop._freeze.memory import bytes_at, raw
from convdrop._program.constants import Constants
from convdrop._program.graph import Graph, operands_in
from convdrop._program.trace import Trace, address_range

_OWN_CODE = (f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__)
UNSEEN = "code that convdrop cannot see, such as a compiled extension,"


class Refusal(NotImplementedError):
    """No program gives the model's results for every input."""


class _Seal(NamedTuple):
    owner: Callable[[], object]
    start: int
    size: int
    # The checksum that it must still have when it is first used, or why it must not be used at all.
    expected: int | str


class Watch(Trace):
    """A trace that raises its refusals, with the line of the model that caused each.

    `call` begins an error, and `way_out` ends it. `folders` hold code that is not the user's.
    """

    def __init__(
        self, constants: Constants, call: str, folders: tuple[str, ...], way_out: str, backend: Backend = HOST
    ) -> None:
        super().__init__(constants, self.reject, backend)
        # On a GPU, a primitive that saves launches is worth more than a free choice of layouts.
        self.chooses_layouts = backend is HOST
        self._call, self._folders, self._way_out = call, (*_OWN_CODE, *folders), way_out
        self._allocations: list[tuple[Callable[[], object], int, int]] = []
        self._seals: list[_Seal] = []
        # The model may catch the error, so it is raised again at the end.
        self.refusal: str | None = None
        # The operations that may change bits, for `explain`.
        self.inexact: list[str] = []
        # The function that the model has called, where the trace only sees its parts.
        self.function: str | None = None

    def forget(self) -> None:
        """A trace refers to itself, so the constants of its graph would otherwise wait for the cycle collector."""
        self.graph = Graph()

    def where(self) -> str:
        """The innermost module, and the nearest line of the user's."""
        owner, frame = None, inspect.currentframe()
        while frame is not None:
            code = frame.f_code
            if owner is None and code.co_name == "forward" and "self" in frame.f_locals:
                owner = type(frame.f_locals["self"]).__name__
            if not code.co_filename.startswith(self._folders):
                return f"{owner or code.co_name} ({code.co_filename}:{frame.f_lineno})"
            frame = frame.f_back
        return owner or "the model"

    def reject(self, reason: str) -> NoReturn:
        """For what the model is doing now."""
        inside = f"{self.function} in " if self.function and self.function.strip("_") not in reason else ""
        self.reject_whole(f"{reason}, in {inside}{self.where()}")

    def reject_whole(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or f"{self._call}: {reason}. A frozen model cannot repeat that. {self._way_out}"
        raise Refusal(self.refusal)

    def allocated(self, owner: object, address: int, size: int) -> None:
        super().allocated(owner, address, size)
        self._allocations.append((ref(owner), address, size))

    def lent(self, owner: object, address: int, size: int) -> None:
        """An input's memory, which the model must not keep."""
        self._allocations.append((ref(owner), address, size))

    def is_own(self, operand: Operand) -> bool:
        """Whether it lies in an input, or in memory that this call has allocated."""
        return self._region_of(operand) is not None

    def knows(self, operand: Operand) -> bool:
        return self.is_own(operand) or self._constants.adopted(operand.address, operand.address + 1) is not None

    def keeps_variables(self) -> bool:
        """Asked once the caller has let go of the inputs and the results."""

        def any_alive() -> bool:
            return any(owner() is not None and self.is_variable(bytes_at(*span)) for owner, *span in self._allocations)

        if any_alive():
            gc.collect()
        return any_alive()

    def seal(self, owner: object, address: int, size: int, reason: str | None = None) -> None:
        """New memory that must be as it is now when it is first used. With a reason, it must never be used."""
        if size:
            self._seals.append(_Seal(ref(owner), address, size, reason or zlib.crc32(raw(address, size))))

    def use(self, operand: Operand) -> None:
        """Comes before anything reads the operand or writes to it."""
        if not self._seals:
            return
        low, high = address_range(operand)
        seals, self._seals = [each for each in self._seals if each.owner() is not None], []
        for seal in seals:
            if low == high or high <= seal.start or seal.start + seal.size <= low:
                self._seals.append(seal)
            elif isinstance(seal.expected, str):
                self.function = None
                self.reject(seal.expected)
            elif zlib.crc32(raw(seal.start, seal.size)) != seal.expected:
                self.reject(f"{UNSEEN} has filled a tensor that is then used")

    def record(self, primitive: Primitive[...], arguments: Sequence[Any]) -> None:
        for operand in operands_in(arguments) if self._seals else ():
            self.use(operand)
        super().record(primitive, arguments)

    def add_output(self, operand: Operand) -> None:
        self.use(operand)
        region = self._region_of(operand)
        if region is not None and not region.is_variable:
            # The program will treat it as a variable, but its values are constant, so a cache may keep it.
            self._allocations = [
                (owner, start, size) for owner, start, size in self._allocations if start != region.start
            ]
        super().add_output(operand)

"""The trace of a training step. It may draw: each run asks PyTorch's generator again, in the same order."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NoReturn

import torch

from convdrop._backend import Primitive, PythonStep, Step
from convdrop._backend.protocol import Draw, Mask, Operand
from convdrop._freeze.watch import Refusal, Watch
from convdrop._program.constants import Constants
from convdrop._program.graph import Slot, operands_in, reads_and_writes
from convdrop.torch import _compat
from convdrop.torch._compat import aten
from convdrop.torch._freeze import callbacks
from convdrop.torch._freeze.library import Torch
from convdrop.torch._freeze.operations import Operations
from convdrop.torch._freeze.tensors import operand_of, storage_of

# The bridge makes every draw from these: a seed for one of convdrop's streams, or uniform fractions.
_SOURCES = (aten.random.default, aten.rand.default, aten.rand.generator)


def _stream_of(value: object) -> Draw | None:
    return value.draw if type(value) is Mask else value if type(value) is Draw else None


def _with_seed(value: Any, seed: int) -> Any:
    if type(value) is Mask:
        return value._replace(draw=value.draw._replace(seed=seed))
    return value._replace(seed=seed) if type(value) is Draw else value


def _prepare_seeded(primitive: Primitive[...], *arguments: Any) -> Step:
    def run(*addresses: int) -> None:
        seed = ctypes.c_int64.from_address(addresses[-1]).value
        step: Any = primitive.prepare(*[_with_seed(each, seed) for each in arguments[:-1]])
        step(*addresses[:-1])

    return PythonStep(run, len(list(operands_in(arguments))))


@cache
def _seeded(primitive: Primitive[...]) -> Primitive[...]:
    """It reads its seed from one more operand."""
    return Primitive(primitive.name, partial(_prepare_seeded, primitive))


class TrainingWatch(Watch):
    """Each draw counts as a write to the input `order`, so that no pass drops or moves it."""

    keeps_draws = True

    def __init__(self, constants: Constants, order: torch.Tensor) -> None:
        super().__init__(constants, "torch.compile", Torch.folders, "")
        self.order, self.may_draw, self.has_drawn = order, True, False
        # The inputs that are not copies.
        self.read_only: set[Slot] = set()
        # By its value, each seed's tensor, and that as an operand.
        self.seeds: dict[int, tuple[torch.Tensor, Operand]] = {}

    def reject_whole(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Refusal(self.refusal)

    def record(self, primitive: Primitive[...], arguments: Sequence[Any]) -> None:
        for operand in reads_and_writes(primitive, arguments)[1]:
            if self.is_variable(operand) and self.view_of(operand).slot in self.read_only:
                self.reject(f"{primitive.name} writes to an input that needs a gradient")
        stream = next(filter(None, map(_stream_of, arguments)), None) if primitive.random else None
        if stream is not None and stream.seed in self.seeds:
            primitive, arguments = _seeded(primitive), (*arguments, self.seeds[stream.seed][1])
        super().record(primitive, arguments)


class TrainingOperations(Operations):  # type: ignore[no-untyped-call]
    def __init__(self, watch: TrainingWatch) -> None:
        # An operation that may change bits is refused, since the passes choose other layouts for its operands.
        super().__init__(watch, strict=True, may_draw=False)
        self._training = watch
        self._seed: Any = None

    def _operation(self, func: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if func is not _compat.READ_NUMBER or args[0] is not self._seed:
            return super()._operation(func, args, options)
        seed = func(*args)
        self._training.seeds[seed] = args[0], operand_of(args[0])
        return seed

    def _draw(
        self, func: Any, args: Sequence[Any], options: dict[str, Any], written: Sequence[Any], is_variable: bool
    ) -> Any:
        watch = self._training
        if func not in _SOURCES or options.get("generator") is not None or not watch.may_draw:
            watch.reject(f"{func} draws random numbers")
        watch.has_drawn = True
        result = func(*args, **options)
        watch.allocated(*storage_of(result))
        callbacks.record(watch, func, args, options, [watch.order], [result])
        self._seed = result if func is aten.random.default else None
        return result

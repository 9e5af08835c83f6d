"""Turns an eager call that keeps coming back into a cached Program, which skips its checks and its Python.

A cached function's primitives must follow from its arguments' layouts and plain values. One that reads a tensor's
values, or draws random numbers, is found out as it is traced, and is then always called as it is.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from convdrop._array import Array, Storage
from convdrop._backend import HOST, CachedCall, Caller, Key, Tracing, cache
from convdrop._backend.protocol import Operand
from convdrop._graph.mode import state
from convdrop._graph.variable import Variable
from convdrop._program.build import Executable, build
from convdrop._program.constants import Constants
from convdrop._program.graph import Graph
from convdrop._program.passes import BETWEEN_LAYERS, optimize
from convdrop._program.trace import Trace

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
Operands = TypeVar("Operands", bound=Variable | None)

# Tracing costs as much as several small calls, so a shape or a number that changes all the time is never traced.
TRACED_AT = 3
_NEVER = "never"
# After a trace of inputs that overlap, the key waits for this many more calls.
_BACKOFF_CALLS = 100 * TRACED_AT
# The Python objects around a program.
_OVERHEAD_BYTES = 2048


def is_due(key: Key) -> bool:
    """Counts a call that has no program. If it is the one to trace, later ones are not, unless `keep` follows."""
    seen = cache.find(key) or 0
    if type(seen) is not int:
        return False
    cache.keep(key, _NEVER if seen + 1 >= TRACED_AT else seen + 1, 0)
    return seen + 1 >= TRACED_AT


def keep(key: Key, call: object, held_bytes: int) -> None:
    cache.keep(key, call, held_bytes + _OVERHEAD_BYTES)


class CallTrace:
    """The trace of one eager call. A refusal only costs it its program."""

    def __init__(self, key: Key, inputs: Sequence[Operand]) -> None:
        self._refusals: list[str] = []
        self._constants = Constants()
        self._trace = Trace(self._constants, self._refusals.append)
        if not all(map(self._trace.add_input, inputs)):
            # The next call with this key may have operands that lie apart.
            self._refusals.append("its inputs overlap")
            cache.keep(key, -_BACKOFF_CALLS, 0)

    @property
    def graph(self) -> Graph:
        return self._trace.graph

    @property
    def is_whole(self) -> bool:
        """Whether the graph holds every primitive that has run."""
        return not self._refusals

    def watching(self) -> Tracing:
        return Tracing(None if self._refusals else self._trace)

    def executable(self, outputs: Sequence[Operand]) -> Executable | None:
        if self.is_whole:
            for each in outputs:
                self._trace.add_output(each)
        if not self.is_whole:
            return None
        if len(self.graph.nodes) > 1:
            self._trace.graph = optimize(self.graph, self._constants, BETWEEN_LAYERS)
        return build(self.graph)


def _on_miss(
    key: Key, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any], tensors: list[Variable]
) -> Any:
    if not is_due(key):
        return function(*arguments, **options)
    trace = CallTrace(key, [each._array for each in tensors])
    with trace.watching():
        result = function(*arguments, **options)
    executable = trace.executable([result._array]) if isinstance(result, Variable) else None
    # A write to an operand, or a view of one, involves that operand's history.
    if executable is not None and executable.allocations and not executable.written:
        _, offset, *layout = executable.results[0].view
        call = CachedCall(executable.program, executable.allocations[0], offset, *layout)  # type: ignore[arg-type]
        keep(key, call, executable.held_bytes)
    return result


_call = Caller(_on_miss, state, HOST, Storage, Array, Variable)


def cached(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """For a function whose tensors are among its own arguments. Calls on the CPU that record no graph are cached."""

    @wraps(function)
    def through_the_cache(*arguments: Arguments.args, **options: Arguments.kwargs) -> Returned:
        return _call(function, arguments, options)  # type: ignore[no-any-return]

    return through_the_cache


def on_host(x: Operands) -> Operands:
    """The same memory on the CPU's own backend, for the operands of a loop of many small calls.

    The bridge's operands have another backend. It caches no call, and its freed blocks fragment malloc's heap.
    """
    if x is None or state.recording:
        return x
    array = x._array
    if array.storage.backend is HOST or array.storage.backend.device != HOST.device:
        return x
    return x._of(Array(Storage(HOST, array.storage, False), array.address, array.shape, array.strides, array.dtype))

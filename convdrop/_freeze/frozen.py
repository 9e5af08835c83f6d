"""The object that `freeze` returns."""

import os
from collections.abc import Callable, Hashable, Sequence
from threading import RLock
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakSet

from convdrop._backend import active_trace, cache, get_isa
from convdrop._backend.settings import get_num_threads
from convdrop._freeze import nested
from convdrop._freeze.capture import Capture
from convdrop._freeze.library import Library
from convdrop._freeze.memory import overlaps
from convdrop._freeze.model_copy import ModelCopy, Shared, copy_model
from convdrop._freeze.prepared import Prepared
from convdrop._freeze.reports import tables
from convdrop._freeze.store import Store
from convdrop._freeze.tensors import replicas


class Call(NamedTuple):
    key: Hashable
    structure: nested.Structure
    inputs: Sequence[Any]  # as they were given
    tensors: Sequence[Any]
    addresses: list[int]


class Frozen(Shared):
    """A model that runs as one program for each shape of its arguments. Many threads may call it at once."""

    def __init__(self, library: Library, model: Callable[..., Any]) -> None:
        if not callable(model):
            raise TypeError(f"{library.call}: model is a {type(model).__name__}. Pass a module or a function.")
        self._library, self._lock = library, RLock()
        _LIVING.add(self)
        self._capture = Capture(library, *self._copied(model))
        self._store = Store(self._capture.constants)
        # The passes to leave out.
        self._without: frozenset[str] = frozenset()

    def _copied(self, model: Callable[..., Any]) -> ModelCopy:
        return copy_model(self._library, model)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._capture.model, FunctionType):
            raise TypeError(
                f"freeze: {self!r} cannot be pickled, since pickle stores a function by its name, without its weights. "
                "Freeze a module, or freeze the function after loading."
            )
        with self._lock:
            try:
                self._capture.restore()
                return type(self), (self._library, self._copied(self._capture.model).model)
            finally:
                self._capture.weights.release()

    def __repr__(self) -> str:
        model = self._capture.model
        return f"<frozen {getattr(model, '__name__', type(model).__name__)}>"

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if active_trace() is not None:
            # It is part of a model that is being frozen, whose trace must see its primitives.
            with self._lock:
                # That model may go on to use a weight that this one returns.
                self._capture.weights.restore_for_good()
                return self._capture.eagerly(*nested.flattened((arguments, options), self._library.is_input))
        call = self._call_of(arguments, options)
        prepared = self._store.find(call.key)
        if prepared is None:
            prepared, results = self._first_call(call)
        else:
            results = prepared.run(call.tensors, call.addresses)
        return prepared.nested(self._returned(call, prepared, results))

    def _returned(self, call: Call, prepared: Prepared, results: list[Any]) -> list[Any]:
        return results

    def _is_input(self, value: object) -> bool:
        if self._library.is_input(value):
            return True
        if hasattr(type(value), "__dlpack__"):
            # As a plain value, it would have a program prepared for each of its contents.
            raise nested.Opaque(f"another library's {type(value).__name__}")
        return False

    def _call_of(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
        library = self._library
        try:
            structure, inputs = nested.flattened((arguments, options), self._is_input)
        except nested.Opaque as error:
            raise nested.Opaque(
                f"{library.call}: {error} is among the arguments, and a frozen model cannot tell when it changes. "
                f"Pass {library.tensor.__module__.partition('.')[0]}'s tensors and plain values, or bind it with "
                "functools.partial before freezing."
            ) from None
        tensors, settings = library.accepted(inputs)
        layouts, addresses = tuple(map(library.layout, tensors)), list(map(library.address, tensors))
        shared = overlaps(addresses, layouts, 2) if len(tensors) > 1 else ()
        key = structure, layouts, shared, settings, get_isa(), get_num_threads(), self._without
        return Call(key, structure, inputs, tensors, addresses)

    def _first_call(self, call: Call) -> tuple[Prepared, list[Any]]:
        with self._lock:
            prepared = self._store.find(call.key)
            if prepared is None:
                cached = cache.count()
                try:
                    prepared, results = self._prepare(call)
                finally:
                    # The steps of the model's own run are not needed again.
                    cache.truncate(cached)
                    self._capture.weights.release()
                self._store.keep(call.key, prepared)
                return prepared, results
        return prepared, prepared.run(call.tensors, call.addresses)

    def _prepare(self, call: Call) -> tuple[Prepared, list[Any]]:
        return self._capture.prepare(call.structure, call.tensors, self._without)

    def _on_copies(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Prepared, Call]:
        """A report must not write to the caller's tensors."""
        call = self._call_of(arguments, options)
        copies = replicas(self._library, call.tensors)
        call = call._replace(tensors=copies, addresses=list(map(self._library.address, copies)))
        return self._store.find(call.key) or self._first_call(call)[0], call

    def explain(self, /, *arguments: Any, **options: Any) -> None:
        """Prints the steps of the program for these arguments or, without any, of the one that ran last."""
        prepared = self._on_copies(arguments, options)[0] if arguments or options else self._store.latest()
        if prepared is None:
            raise RuntimeError("explain: the frozen model has not been called yet. Call it, or pass explain an input.")
        print(tables.explanation(prepared))

    def profile(self, /, *arguments: Any, **options: Any) -> None:
        """Runs the program for these arguments a few times, and prints each step's time and its share of the peak."""
        prepared, call = self._on_copies(arguments, options)
        print(tables.profile(prepared, call.tensors, call.addresses))


def _unlock_all() -> None:
    """A thread that was preparing a shape at a fork does not exist in the child."""
    for frozen in _LIVING:
        frozen._lock = RLock()


_LIVING: WeakSet[Frozen] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)

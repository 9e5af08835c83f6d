"""Calls a module with other tensors than its own."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from operator import setitem
from threading import RLock
from typing import Any
from weakref import ref

from convdrop._functions.operands import as_tensor
from convdrop._tensor import Tensor
from convdrop.nn._module import Module

__all__ = ["functional_call"]

# By the module's identity. Without turns, one thread would take another's replacements for the module's own tensors.
_turns: dict[int, tuple[RLock, ref[Module]]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turns.clear)


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)` with the named parameters and buffers replaced for that one call.

    With `tie_weights`, a tensor is replaced under all its names. With `strict`, every one must be given.
    Threads that pass the same module take turns.
    """
    turn, _ = _turns.setdefault(id(module), (RLock(), ref(module, partial(_turns.pop, id(module)))))
    with turn:
        swaps = _swaps(module, parameter_and_buffer_dicts, tie_weights, strict)
        registries, keys = [swap[0] for swap in swaps], [swap[1] for swap in swaps]
        restoring = map(setitem, registries, keys, [registry[key] for registry, key, _ in swaps])
        try:
            for registry, key, value in swaps:
                registry[key] = value
            return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
        finally:
            list(restoring)  # one compiled loop, which Ctrl-C cannot cut short


def _swaps(
    module: Module, dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]], tie_weights: bool, strict: bool
) -> list[tuple[Any, str, Tensor]]:
    """Each registry and key that gets another tensor, and that tensor."""
    call = "functional_call"
    pairs = [pair for each in ([dicts] if isinstance(dicts, Mapping) else dicts) for pair in each.items()]
    given = {name: as_tensor(call, name, value) for name, value in pairs}
    places = {
        f"{path}.{name}".lstrip("."): (registry, name, tensor)
        for path, child in module.named_modules(remove_duplicate=False)
        for registry in (child._parameters, child._buffers)
        for name, tensor in registry.items()
        if tensor is not None
    }
    if len(given) < len(pairs) or not given.keys() <= places.keys():
        wrong = sorted(given.keys() - places.keys()) or "a name twice"
        raise ValueError(
            f"{call}: it was given {wrong}. Name each of the module's parameters and buffers at most once."
        )
    if tie_weights:
        tied: dict[int, Tensor] = {}
        for name, value in given.items():
            if tied.setdefault(id(places[name][2]), value) is not value:
                raise ValueError(
                    f"{call}: {name} is tied to another name, but differs. Pass one, or tie_weights=False."
                )
        given = {name: tied[id(own)] for name, (_, _, own) in places.items() if id(own) in tied}
    if strict and len(given) < len(places):
        raise RuntimeError(f"{call}: {sorted(places.keys() - given.keys())} are missing. Pass them, or strict=False.")
    return [(places[name][0], places[name][1], value) for name, value in given.items()]

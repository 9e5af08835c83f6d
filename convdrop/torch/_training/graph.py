"""Decides how a call of a graph that needs gradients runs.

A key's calls run routed until a backward pass has gone through one. Only then is it known that nobody differentiates
the gradients, for which Programs would have kept too little.
"""

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from convdrop._backend import get_isa
from convdrop._backend.settings import get_num_threads
from convdrop._freeze.store import MOST_PROGRAMS
from convdrop._graph.locks import fork_safe_lock
from convdrop.torch import _compat
from convdrop.torch._audit import Audit, UncoveredError
from convdrop.torch._freeze.tensors import is_dense_on_host, is_lazy, layout_of
from convdrop.torch._scope import run_in_scope
from convdrop.torch._settings import program
from convdrop.torch._training.call import Call
from convdrop.torch._training.capture import Routed, Used, capture, plainly
from convdrop.torch._training.programs import Programs

# A graph whose outputs are used in yet another way stays routed.
_MOST_CAPTURES = 3
# What `plain_context` gives in grad mode, outside inference mode.
_RECORDING = 1
_LOG = logging.getLogger("convdrop")
_CAPTURING = fork_safe_lock()


class _Entry:
    """What is known of the calls with one key."""

    def __init__(self) -> None:
        self.is_due, self.captures = False, 0
        self.used: Used | None = None
        self.programs: Programs | None = None
        self.refusal: str | None = None


class TrainedGraph:
    def __init__(self, graph: Callable[..., Any], strict: bool) -> None:
        self._graph, self._strict, self._is_differentiated_twice = graph, strict, False
        self.entries: dict[Hashable, _Entry] = {}
        # An idle arena. Fresh pages would cost a good part of a step.
        self._spare: list[torch.Tensor] = []

    def __call__(self, arguments: Sequence[Any]) -> Any:
        routed = partial(self._routed, [None if isinstance(each, torch.Tensor) else (each,) for each in arguments])
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        is_plain_call = _compat.plain_context(Audit) == _RECORDING and not _compat.are_saved_tensors_hooked()
        key = _key_of(arguments) if is_plain_call and not self._is_differentiated_twice else None
        if key is None:
            return routed(tensors, plainly)
        entry = self._entry(key)
        if entry.is_due:
            self._capture(entry, routed, tensors)
        if programs := entry.programs:
            call = Call(programs, routed, tensors, self._spare, partial(self._note_surprise, entry))
            if (results := call.results()) is not None:
                return results
        results = routed(tensors, plainly)
        for each in results if entry.captures < _MOST_CAPTURES and not programs else ():
            if isinstance(each, torch.Tensor) and each.grad_fn and not any(each is other for other in tensors):
                each.grad_fn.register_prehook(partial(self._note_backward, entry))
        return results

    def _routed(
        self,
        constants: Sequence[tuple[Any] | None],
        tensors: Sequence[torch.Tensor],
        around: Callable[[Callable[[], Any]], Any],
    ) -> Any:
        rest = iter(tensors)
        arguments = [next(rest) if each is None else each[0] for each in constants]
        return run_in_scope(self._strict, None, around, partial(self._graph, *arguments))

    def _entry(self, key: Hashable) -> _Entry:
        entry = self.entries.get(key)
        if entry is None:
            entry = _Entry()
            self.entries = dict([*self.entries.items(), (key, entry)][-MOST_PROGRAMS:])
        return entry

    def _note_backward(self, entry: _Entry, cotangents: object) -> None:
        if torch.is_grad_enabled():
            self._stay_routed()
        entry.is_due = entry.programs is None and entry.captures < _MOST_CAPTURES

    def _note_surprise(self, entry: _Entry, used: Used) -> None:
        if not torch.is_grad_enabled():
            entry.programs, entry.used, entry.is_due = None, used, entry.captures < _MOST_CAPTURES
            return
        self._stay_routed()
        text = (
            "torch.compile: a backward pass with create_graph=True came after ones without, for which convdrop had "
            "made programs. The derivatives of this pass's gradients may differ from the converted model's in their "
            "last bits. Take such a pass in the first step too, or use convdrop.torch.convert."
        )
        if self._strict:
            raise UncoveredError(text)
        warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _stay_routed(self) -> None:
        self._is_differentiated_twice, self.entries, self._spare = True, {}, []

    def _capture(self, entry: _Entry, routed: Routed, tensors: Sequence[torch.Tensor]) -> None:
        with _CAPTURING:
            if entry.is_due:
                try:
                    entry.programs = capture(routed, tensors, entry.used)
                except Exception as error:
                    # If the graph itself has raised it, the routed call raises it again.
                    entry.refusal, entry.captures = str(error), _MOST_CAPTURES
                    _LOG.info("torch.compile: a graph's gradients run routed, not as programs: %s", error)
                entry.is_due, entry.captures = False, entry.captures + 1


def _key_of(arguments: Sequence[Any]) -> Hashable:
    parts: list[Any] = [get_isa(), get_num_threads(), torch.get_default_dtype(), program.is_on]
    for each in arguments:
        if not isinstance(each, torch.Tensor):
            if not isinstance(each, int | float):
                return None
            parts.append(repr(each))
        elif is_dense_on_host(each) and not is_lazy(each):
            parts += layout_of(each), each.requires_grad
        else:
            return None
    return tuple(parts)

"""Learns what a call of PyTorch's comes to, so that the next one like it skips the bridge's Python.

A call is known once it has been seen to come to one cached Program on its own tensors, or to be left to PyTorch. Its
key is its function and its arguments as they were given, with each tensor's layout. pyx/calls/routed.pyx finds it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from convdrop._backend import Key, KnownCall
from convdrop._program import calls
from convdrop.torch._calls.autograd import Ran
from convdrop.torch._calls.route import may_overwrite
from convdrop.torch._routing.lookup import calls_natives, handler_of
from convdrop.torch._settings import routed

LEFT_TO_PYTORCH = "left to PyTorch"
# PyTorch's Python functions check their arguments with these, which read nothing that a key lacks.
_LOOKS = frozenset(["__get__", "dim", "size", "numel", "is_floating_point", "is_complex", "broadcast_tensors"])


def learned(key: Key, tensors: list[torch.Tensor], call: Callable[[], Any], functions: Sequence[Any]) -> Any:
    """Makes the call. That must add to `functions` each one that reaches the routing mode, its own too."""
    ran: list[Ran] = []
    outer = routed.ran
    try:
        routed.ran = ran
        result = call()
    finally:
        routed.ran = outer
    natives = [each for each in functions if not calls_natives(each) and each.__name__ not in _LOOKS]
    if len(natives) == 1 and (handler := handler_of(natives[0])) and handler.route:
        if len(ran) == 1:
            _keep_routed(key, tensors, result, ran[0])
        # A rewrite may depend on anything. So may a tensor of one element, which can stand for a number.
        elif not ran and handler.rewrite is None and all(each.numel() != 1 for each in tensors):
            calls.keep(key, LEFT_TO_PYTORCH, 0)
    return result


def _keep_routed(key: Key, tensors: list[torch.Tensor], result: Any, ran: Ran) -> None:
    places = {id(each): at for at, each in enumerate(tensors)}
    returned = result if type(result) is tuple else (result,)
    if (
        ran.cached is not None
        and sorted(map(id, ran.tensors)) == sorted(places)
        and list(map(id, returned)) == list(map(id, ran.results))
    ):
        replay = ran.cached.program if ran.cached.join is None else ran.cached.run
        call = KnownCall(replay, [places[id(each)] for each in ran.tensors], may_overwrite if ran.overwrites else None)
        # It may outlive the program's own entry.
        calls.keep(key, call, ran.cached.held_bytes)

"""Freezes a function only at the shapes that keep coming back."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from convdrop._backend import empty_pool
from convdrop._freeze.frozen import Frozen
from convdrop._freeze.model_copy import ModelCopy
from convdrop._freeze.native import NativeLibrary
from convdrop._freeze.watch import Refusal
from convdrop._tensor import Tensor

# Freezing costs about ten calls. A shape is frozen once it has had this many of the latest calls without a program.
_SIGHTINGS, _LATEST = 3, 16


def _bytes_spanned(tensor: Tensor) -> int:
    low, high = tensor._array.byte_range()
    return high - low


class FrozenWhenRepeated(Frozen):
    """For a function without state. Where it cannot be frozen, it is called as it is.

    `weights` are not copied. With `first_at_once`, the first call is frozen, and nothing else may read them afterwards.
    """

    def __init__(self, function: Callable[..., Any], weights: Sequence[Tensor], first_at_once: bool) -> None:
        # A view must come after the tensor that holds it.
        self._weights = sorted(weights, key=_bytes_spanned, reverse=True)
        super().__init__(NativeLibrary(), function)
        self._capture.is_checked = True
        self._latest: deque[Hashable] = deque(maxlen=_LATEST)
        self._at_once, self._keeps_weights = first_at_once, False
        self._largest = 0
        self.refusal: str | None = None
        if not first_at_once:
            self._keep_weights()

    def _copied(self, model: Callable[..., Any]) -> ModelCopy:
        return ModelCopy(model, self._weights)

    def _keep_weights(self) -> None:
        with self._lock:
            self._capture.weights.restore_for_good()
            self._keeps_weights = True

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        call = self._call_of(arguments, options)
        if prepared := self._store.find(call.key):
            return prepared.nested(prepared.run(call.tensors, call.addresses))
        self._latest.append(call.key)
        if not self.refusal and (self._at_once or list(self._latest).count(call.key) >= _SIGHTINGS):
            try:
                prepared, results = self._first_call(call)
                self._at_once = False
                return prepared.nested(results)
            except Refusal as error:
                self.refusal = str(error)
        if not self._keeps_weights:
            self._keep_weights()
        size = sum([each.numel() for each in call.tensors])
        if size > self._largest:
            # The idle blocks are those of smaller calls, and would mostly stay idle.
            self._largest = size
            empty_pool()
        return self._capture.model(*arguments, **options)

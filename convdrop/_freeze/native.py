"""Freezing of convdrop's own modules and functions."""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from convdrop import _host
from convdrop._array import Array, Storage
from convdrop._backend.protocol import Backend
from convdrop._core.dtypes import bool_
from convdrop._freeze import nested
from convdrop._freeze.frozen import Call, Frozen
from convdrop._freeze.memory import Layout
from convdrop._freeze.prepared import Prepared
from convdrop._freeze.tensors import replicas, values_of
from convdrop._freeze.watch import Refusal, Watch
from convdrop._graph.mode import is_grad_enabled, no_grad
from convdrop._tensor import Tensor
from convdrop.nn import Module


class NativeLibrary:
    call = "freeze"
    tensor: type = Tensor
    module: type = Module
    folders: tuple[str, ...] = ()
    way_out = "Freeze the parts before and after it, or call the model as it is."

    def is_input(self, value: object) -> bool:
        return isinstance(value, Tensor | np.ndarray)

    def check_module(self, module: Module) -> None:
        pass

    def is_training(self, module: Module) -> bool:
        return module.training

    def accepted(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Hashable]:
        kinds = tuple([isinstance(each, Tensor) for each in inputs])
        tensors = [
            each if isinstance(each, Tensor) else Tensor._of(_host.share("freeze", "an input", each)) for each in inputs
        ]
        backends = dict.fromkeys(map(self.backend, tensors))
        if len(backends) > 1:
            raise Refusal(
                f"freeze: the inputs are on {' and '.join([each.device for each in backends])}, and a frozen model "
                "runs on one device. Move them to one with .to()."
            )
        for tensor in tensors:
            if tensor._requires_grad and is_grad_enabled():
                raise RuntimeError(
                    f"freeze: the input of shape {tensor.shape} requires a gradient, which a frozen model cannot give. "
                    "Pass its .detach(), or make the call under no_grad()."
                )
        return tensors, (kinds, *backends)

    def layout(self, tensor: Tensor) -> Layout:
        array = tensor._array
        return array.shape, array.strides, array.dtype

    def address(self, tensor: Tensor) -> int:
        return tensor._array.address

    def memory(self, tensor: Tensor) -> tuple[object, int, int] | None:
        array = tensor._array
        low, high = array.byte_range()
        return array.storage.owner, low, high - low

    def backend(self, tensor: Tensor) -> Backend:
        return tensor._array.storage.backend

    def empty(self, layout: Layout, backend: Backend) -> Tensor:
        shape, strides, dtype = layout
        array = Array.empty(backend, dtype, shape, strides)
        # It may be given another library's bytes, whose True need not be 1.
        array.storage.exposed = dtype is bool_
        return Tensor._of(array)

    def view(self, base: Tensor, offset: int, layout: Layout) -> Tensor:
        storage: Storage = base._array.storage
        storage.exposed = storage.exposed or layout[2] is bool_
        return Tensor._of(Array(storage, base._array.address + offset, *layout))._become_view(base, False)

    def note_write(self, tensor: Tensor) -> None:
        if not tensor._array.storage.writable:
            raise ValueError(
                f"freeze: the model writes to the input of shape {tensor.shape}, which is read-only. Pass a copy."
            )
        tensor._array.overwritten()

    def copy_weights(self, tensors: Sequence[Tensor], memo: dict[int, Any]) -> None:
        for tensor, values in zip(tensors, replicas(self, tensors), strict=True):
            memo[id(tensor)] = object.__new__(type(tensor))._start(values._array)
        for tensor in tensors:
            getattr(memo[id(tensor)], "__dict__", {}).update(copy.deepcopy(getattr(tensor, "__dict__", {}), memo))

    def run(self, function: Callable[[], Any], watch: Watch | None) -> Any:
        with no_grad():
            return function()

    def result(self, tensor: Tensor, watch: Watch) -> Tensor:
        if self.backend(tensor) is not watch.graph.backend:
            watch.reject_whole(
                f"the model runs on {watch.graph.backend.device}, and returns a tensor on {tensor.device}"
            )
        return tensor


class FrozenNative(Frozen):
    """What NumPy computes cannot be traced, so the model is traced with tensors in place of its arrays.

    It then runs once with the arrays. That must give the same values, and shows which results are arrays.
    """

    def __init__(self, library: NativeLibrary, model: Callable[..., Any]) -> None:
        super().__init__(library, model)
        self._arrays: WeakKeyDictionary[Prepared, list[bool]] = WeakKeyDictionary()

    def _prepare(self, call: Call) -> tuple[Prepared, list[Any]]:
        if all(isinstance(each, Tensor) for each in call.inputs):
            return super()._prepare(call)
        copies = replicas(self._library, call.tensors)
        given = [new if isinstance(old, Tensor) else new.numpy() for old, new in zip(call.inputs, copies, strict=True)]
        refusal = Refusal(
            "freeze: the model treats an input as a NumPy array, and what NumPy computes cannot be frozen. "
            "Begin the model with convdrop.as_tensor(x), and compute on that."
        )
        try:
            prepared, results = super()._prepare(call._replace(tensors=replicas(self._library, call.tensors)))
        except Refusal:
            raise
        except Exception as error:
            # The mistake may be the caller's, and this is then the eager call's error.
            self._capture.eagerly(call.structure, given)
            raise refusal from error
        eager = self._capture.eagerly(call.structure, given)
        eager_structure, eager_leaves = nested.flattened(eager, self._library.is_input)
        structure, leaves = nested.flattened(prepared.nested(results), self._library.is_input)
        if structure != eager_structure or self._contents(leaves) != self._contents(eager_leaves):
            raise refusal
        are_arrays = {
            id(ours): isinstance(theirs, np.ndarray) for ours, theirs in zip(leaves, eager_leaves, strict=True)
        }
        self._arrays[prepared] = [are_arrays[id(each)] for each in results]
        return prepared, prepared.run(call.tensors, call.addresses)

    def _contents(self, leaves: Sequence[Any]) -> list[Hashable]:
        with no_grad():
            tensors, _ = self._library.accepted(leaves)
        return [(each.shape, each.dtype, values_of(self._library, each)) for each in tensors]

    def _returned(self, call: Call, prepared: Prepared, results: list[Any]) -> list[Any]:
        are_arrays = self._arrays.get(prepared)
        if are_arrays is None:
            return results
        given = dict(zip(map(id, call.tensors), call.inputs, strict=True))
        return [
            each if not is_array else given[id(each)] if id(each) in given else each.numpy()
            for each, is_array in zip(results, are_arrays, strict=True)
        ]

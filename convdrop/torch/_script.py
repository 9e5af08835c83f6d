"""Repeats a call on the CPU without checking its arguments or recording its graph again.

Between two large kernels Python runs from a cold cache, and there that work would cost as much as a small layer.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from threading import local
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from convdrop._arguments import check_rank
from convdrop._array import Array, Storage
from convdrop._backend import HOST
from convdrop._backend.protocol import Backend
from convdrop._graph.mode import Recording
from convdrop._graph.variable import Variable
from convdrop._layout import strides_like
from convdrop.torch._crossing import DTYPES, SMALLEST_POOLED, TORCH_DTYPES, pooled_tensor
from convdrop.torch._tape import ShortTape, tape_of

# In a rehearsal, the inputs and then the allocations lie this far apart.
_APART = 1 << 64
_MOST_SCRIPTS = 4096


class _Place(NamedTuple):
    address: int


class _NeedsValues(Exception):
    """The function reads an operand's values, or brings in some of its own."""


class _Rehearsal:
    """A backend that only notes what it is asked. It agrees to whatever it may decline."""

    device = HOST.device

    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.sizes: list[int] = []
        self.calls: list[tuple[str, tuple[Any, ...]]] = []

    def allocate(self, size: int) -> _Place:
        self.sizes.append(size)
        return _Place((self.inputs + len(self.sizes) - 1) * _APART)

    def download(self, *arguments: int) -> None:
        raise _NeedsValues

    upload = download

    def __getattr__(self, name: str) -> Callable[..., bool]:
        def note(*arguments: Any) -> bool:
            self.calls.append((name, arguments))
            return True

        return note


def _arrays_in(values: Sequence[object]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, Array):
            yield value
        elif type(value) in (tuple, list):
            yield from _arrays_in(cast(Sequence[object], value))


class Script:
    """The backend's part in one call of a function that never looks at values or at how its operands overlap.

    With `needs`, which says which inputs require a gradient, it has a `tape`, and what that saves follows the results.
    """

    def __init__(self, function: Callable[..., Any], layouts: Sequence[Any], needs: Sequence[bool] | None) -> None:
        rehearsal = _Rehearsal(len(layouts))
        for shape, _, _ in layouts:
            check_rank("convdrop.torch", len(shape))
        arrays = [
            Array(Storage(cast(Backend, rehearsal), None), at * _APART, tuple(shape), strides, DTYPES[dtype])
            for at, (shape, strides, dtype) in enumerate(layouts)
        ]
        inputs = [Variable._of(array) for array in arrays]
        for variable, needed in zip(inputs, needs or (), strict=False):
            variable._requires_grad = needed
        with Recording(needs is not None):
            outputs = function(*inputs)
        results = [None if output is None else output._array for output in outputs]
        self.tape: Any = None
        if needs is not None and None not in results:
            carriers = [*arrays, *cast(list[Array], results)]
            self.tape = tape_of(inputs, outputs, carriers)
            results = list(carriers[len(arrays) :])

        self._written = [at for at, array in enumerate(arrays) if array.storage.version]
        self._calls = rehearsal.calls
        operands = {id(array): array for _, arguments in self._calls for array in _arrays_in(arguments)}
        self._operands = [(array, *divmod(array.address, _APART)) for array in operands.values()]
        self._places = [None if array is None else array.address // _APART for array in results]
        by_place = dict(zip(self._places, results, strict=True))
        self._allocations = [(size, by_place.get(at)) for at, size in enumerate(rehearsal.sizes, len(arrays))]

        def is_whole(array: Array) -> bool:
            place, offset = divmod(array.address, _APART)
            if place < len(arrays):
                return array is arrays[place] and place in self._written
            dense = strides_like(array.shape, array.shape, array.strides) == array.strides
            return (
                dense and not offset and 0 < array.size * array.dtype.itemsize == rehearsal.sizes[place - len(arrays)]
            )

        present = [array for array in results if array is not None]
        self.is_usable = (
            all(map(is_whole, present))
            and len({array.address for array in present}) == len(present)
            and (needs is None or type(self.tape) is ShortTape)
        )

    def play(self, tensors: Sequence[torch.Tensor], lasting: bool) -> list[Any] | None:
        """The results, or None if nothing was done. For `lasting`, see `backend_of`."""
        try:
            addresses = [tensor.data_ptr() for tensor in tensors]
        except RuntimeError:
            return None
        if not all(addresses):
            return None
        held: list[Any] = list(tensors)
        for size, result in self._allocations:
            if result and (lasting or size < SMALLEST_POOLED):
                held.append(
                    torch.empty_strided(result.shape, result.strides, dtype=TORCH_DTYPES[result.dtype], device="cpu")
                )
                addresses.append(held[-1].data_ptr())
                continue
            memory: Any = HOST.allocate(size)
            addresses.append(memory.address)
            if result:
                strides = [stride * result.dtype.itemsize for stride in result.strides]
                memory = pooled_tensor(np.ndarray(result.shape, result.dtype, memory, 0, strides))
            held.append(memory)
        for array, place, offset in self._operands:
            array.address = addresses[place] + offset
        for name, arguments in self._calls:
            # A call that may be declined is its function's first.
            if getattr(HOST, name)(*arguments) is False:
                self.is_usable = False
                return None
        for at in self._written:
            torch.autograd.graph.increment_version(tensors[at])
        return [None if place is None else held[place] for place in self._places]


class _Scripts(local):
    """Playing a script changes its operands, so each thread has its own."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Script | None] = {}


_scripts = _Scripts()


def script_of(
    key: Hashable, function: Callable[..., Any], tensors: Sequence[torch.Tensor], needs: tuple[bool, ...] | None = None
) -> Script | None:
    """`key` stands for all that `function` depends on besides the layouts of `tensors`, which are on the CPU."""
    layouts = tuple([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors])
    known, key = _scripts.known, (key, layouts, needs)
    script = known.get(key)
    if script is None and key not in known:
        if len(known) == _MOST_SCRIPTS:
            known.clear()
        with suppress(_NeedsValues):
            script = Script(function, layouts, needs)
        known[key] = script
    return script if script is not None and script.is_usable else None

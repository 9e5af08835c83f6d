"""Finds what a call has changed in the frozen model's copy of a model, and undoes it."""

import pickle
import random
import zlib
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from operator import is_
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from convdrop._freeze import nested
from convdrop._freeze.attributes import attributes_of, contents_of, declared_slots, slots_of
from convdrop._freeze.library import Library
from convdrop._freeze.tensors import flattened, values_of

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MISSING = "missing"


def global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class Change(NamedTuple):
    name: str
    value: Hashable  # equal for equal new values


class _Entries:
    """A snapshot of a dict, or of an object's `__dict__`. `prefix` comes before a key in an error."""

    def __init__(self, holder: Any, prefix: str) -> None:
        self._holder, self._prefix = holder, prefix
        self._before = dict(self._now())

    def _now(self) -> dict[Any, Any]:
        entries: dict[Any, Any] = self._holder
        return entries

    def has_changed(self) -> bool:
        now, before = self._now(), self._before
        return bool(now or before) and (now.keys() != before.keys() or not all(map(is_, now.values(), before.values())))

    def changes(self) -> Iterator[tuple[Hashable, str, object]]:
        """Each one's key, name and new value."""
        now = self._now()
        for key in {**self._before, **now}:
            if now.get(key, _MISSING) is not self._before.get(key, _MISSING):
                yield key, f"{self._prefix}{key}", now.get(key, _MISSING)

    def restore(self) -> None:
        self._holder.clear()
        self._holder.update(self._before)


class _Slots(_Entries):
    """A snapshot of an object's `__slots__`, any of which may be empty."""

    def _now(self) -> dict[Any, Any]:
        return slots_of(self._holder)

    def restore(self) -> None:
        now = self._now()
        for name, slot in declared_slots(self._holder).items():
            if name in self._before:
                slot.__set__(self._holder, self._before[name])
            elif name in now:
                slot.__delete__(self._holder)


class _Items:
    """A snapshot of a collection, or of a closure's variable."""

    def __init__(self, holder: list[Any] | set[Any] | deque[Any] | CellType) -> None:
        self._holder = holder
        self._before = self._now()

    def _now(self) -> list[Any]:
        return contents_of(self._holder) if isinstance(self._holder, CellType) else list(self._holder)

    def has_changed(self) -> bool:
        now = self._now()
        return len(now) != len(self._before) or not all(map(is_, now, self._before))

    def changes(self) -> Iterator[tuple[Hashable, str, object]]:
        holder = self._holder
        yield None, "a nonlocal variable" if isinstance(holder, CellType) else f"a {type(holder).__name__}", self._now()

    def restore(self) -> None:
        holder = self._holder
        if not isinstance(holder, CellType):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(self._before)
        elif self._before:
            (holder.cell_contents,) = self._before
        else:
            del holder.cell_contents


def _snapshots_of(library: Library, part: object) -> Iterator[_Entries | _Items]:
    if isinstance(part, dict):
        yield _Entries(part, "")
    elif isinstance(part, list | set | deque | CellType):
        yield _Items(part)
    # A subclass of a collection may have attributes as well.
    if not isinstance(part, library.tensor | FunctionType):
        prefix = f"{type(part).__name__}."
        if (attributes := attributes_of(part)) is not None:
            yield _Entries(attributes, prefix)
        if declared_slots(part):
            yield _Slots(part, prefix)


def _checksum(value: object) -> int:
    return zlib.crc32(value.tobytes() if isinstance(value, np.ndarray) else pickle.dumps(value))


class State:
    """What the parts of a model held when it was frozen. The values of its tensors are the trace's concern."""

    def __init__(self, library: Library, parts: Sequence[Any]) -> None:
        self._library = library
        self._snapshots = [snapshot for part in parts for snapshot in _snapshots_of(library, part)]
        # A model may assign to a weight's `.data`, as a masked convolution does.
        tensors: list[Any] = [each for each in parts if isinstance(each, library.tensor) and library.memory(each)]
        self._tensors = [(each, each.data, self._placement(each)) for each in tensors]
        # These cannot be put back, so a change is found again on each later call.
        self._checksums = [(each, _checksum(each)) for each in parts if isinstance(each, (np.ndarray, *_GENERATORS))]

    def _placement(self, tensor: Any) -> Hashable:
        return self._library.address(tensor), self._library.layout(tensor)

    def _moved(self) -> list[tuple[Any, Any]]:
        """The weights that have other memory now, each with the `.data` that it had."""
        return [(tensor, data) for tensor, data, placement in self._tensors if self._placement(tensor) != placement]

    def lasting_change(self) -> str | None:
        """The name of something that has changed, and that `restore` cannot put back."""
        for value, checksum in self._checksums:
            if _checksum(value) != checksum:
                return f"a {type(value).__name__}" + (
                    f" of shape {value.shape}" if isinstance(value, np.ndarray) else ""
                )
        return None

    def changes(self) -> dict[Hashable, Change]:
        """By the place that has changed."""
        found: dict[Hashable, Change] = {
            (snapshot, key): Change(name, self._fingerprint(value))
            for snapshot in self._snapshots
            if snapshot.has_changed()
            for key, name, value in snapshot.changes()
        }
        for tensor, _ in self._moved():
            found[id(tensor)] = Change(f"a weight of shape {tuple(tensor.shape)}", self._fingerprint(tensor))
        return found

    def _fingerprint(self, value: object) -> Hashable:
        library = self._library
        try:
            structure, tensors = flattened(library, value)
        except nested.Opaque:
            return id(value)
        return structure, *[
            (library.layout(each), values_of(library, each)) if library.memory(each) else id(each) for each in tensors
        ]

    def restore(self) -> None:
        for tensor, data in self._moved():
            tensor.data = data
        for snapshot in self._snapshots:
            if snapshot.has_changed():
                snapshot.restore()

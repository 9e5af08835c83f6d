"""The memory that programs read, and that depends on none of their inputs."""

import ctypes
from bisect import bisect_right, insort
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from convdrop._backend import HOST, Tracing
from convdrop._backend.protocol import Backend
from convdrop._program.graph import Slot, View


def new_constant(size: int, backend: Backend = HOST) -> Slot:
    """Uninitialised."""
    with Tracing(None):
        memory = backend.allocate(size)
    return Slot(size, is_constant=True, address=memory.address, owner=memory)


def bytes_on_host(backend: Backend, address: int, size: int) -> Any:
    """A buffer: the memory itself, which it does not keep alive, or else a copy."""
    if backend is HOST:
        return (ctypes.c_char * size).from_address(address)
    copy = (ctypes.c_char * size)()
    if size:
        backend.download(ctypes.addressof(copy), address, size)
    return copy


class Packing(NamedTuple):
    """Where a packed constant came from, and how it goes back."""

    weight: View
    unpack: Callable[[int, int], None]


class Constants:
    """Programs that are built with one of these share what they have in common, for as long as any of them lives."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._adopted: dict[int, Slot] = {}
        # Copies and packed weights, by what they were made from.
        self.made: WeakValueDictionary[Hashable, Slot] = WeakValueDictionary()
        # For the constants that were packed from adopted memory.
        self.packings: WeakKeyDictionary[Slot, Packing] = WeakKeyDictionary()
        self._digests: WeakKeyDictionary[Slot, bytes] = WeakKeyDictionary()

    def adopt(self, owner: object, address: int, size: int) -> None:
        """Memory that nothing else will write to, such as a private copy of a weight, is read where it lies."""
        if size and self.adopted(address, address + size) is None:
            insort(self._starts, address)
            self._adopted[address] = Slot(size, is_constant=True, address=address, owner=owner)

    def adopted(self, low: int, high: int) -> Slot | None:
        """The adopted memory that holds all the bytes between two addresses."""
        at = bisect_right(self._starts, low)
        start = self._starts[at - 1] if at else None
        return None if start is None or high > start + self._adopted[start].size else self._adopted[start]

    def is_adopted(self, slot: Slot) -> bool:
        return self._adopted.get(slot.address) is slot

    def copy_of(self, low: int, high: int, backend: Backend = HOST) -> Slot:
        """The bytes between two addresses, as they are now."""
        values = bytes_on_host(backend, low, high - low)
        import hashlib  # it loads OpenSSL, which would slow convdrop's import

        digest = hashlib.sha256(values).digest() + backend.device.encode()
        slot = self.made.get(digest)
        if slot is None:
            slot = new_constant(high - low, backend)
            backend.upload(slot.address, ctypes.addressof(values), high - low)
            self.made[digest], self._digests[slot] = slot, digest
        return slot

    def key_of(self, view: View) -> Hashable:
        """Stands for its values. That of a copy, such as a normalised weight, does not keep the copy alive."""
        return self._digests.get(view.slot, view.slot), *view[1:]

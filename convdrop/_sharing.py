"""Memory that other libraries can reach. When it comes in again, writes through either tensor count for both."""

from functools import partial
from weakref import ref

from convdrop._array import Array, Storage
from convdrop._core import layout

# By device, lowest address and bytes spanned. A live storage keeps its memory, so no other allocation lies there.
_known: dict[tuple[str, int, int], ref[Storage]] = {}


class Alias(Storage):
    """Another storage's memory, with an owner and a read-only flag of its own."""

    __slots__ = ("_root",)

    def __init__(self, of: Storage, owner: object, writable: bool) -> None:
        self.backend, self.owner, self.writable, self.exposed, self._root = of.backend, owner, writable, True, of.root

    @property
    def root(self) -> Storage:
        return self._root

    @property
    def version(self) -> int:
        return self._root.version

    @version.setter
    def version(self, version: int) -> None:
        self._root.version = version


def _first_with_memory_of(array: Array) -> Storage:
    storage = array.storage
    low, high = layout.extent(array.shape, array.strides)
    if low == high:
        return storage
    size = array.dtype.itemsize
    key = storage.backend.device, array.address + low * size, (high - low) * size
    # The callback's argument is pop's default.
    return _known.setdefault(key, ref(storage.root, partial(_known.pop, key)))() or storage


def note_export(array: Array) -> None:
    """For a protocol that hands over only an address."""
    array.storage.exposed = True
    _first_with_memory_of(array)


def imported(array: Array) -> Array:
    """Joins a new array on foreign memory to a live one that spans the same bytes."""
    storage, first = array.storage, _first_with_memory_of(array)
    if first is not storage and type(storage) is not Alias:
        array.storage = Alias(first, storage.owner, storage.writable)
    return array

"""What freezing does with the tensors of either library."""

from collections.abc import Sequence
from typing import Any

from convdrop._freeze import nested
from convdrop._freeze.library import Library
from convdrop._freeze.memory import copy_elements, is_empty, overlaps
from convdrop._freeze.values import values_at


def flattened(library: Library, value: object) -> tuple[nested.Structure, list[Any]]:
    return nested.flattened(value, lambda each: isinstance(each, library.tensor))


def values_of(library: Library, tensor: Any) -> bytes:
    return values_at(library.address(tensor), library.layout(tensor), library.backend(tensor))


def replicas(library: Library, tensors: Sequence[Any]) -> list[Any]:
    """Copies that keep their strides, and share memory where the originals do."""
    addresses, layouts = list(map(library.address, tensors)), list(map(library.layout, tensors))
    backends = list(map(library.backend, tensors))
    copies = [
        library.empty(layout, own) if is_empty(layout) else None for layout, own in zip(layouts, backends, strict=True)
    ]
    for members, offsets, size in overlaps(addresses, layouts):
        widest = max(members, key=lambda at: layouts[at][2].itemsize)
        dtype = layouts[widest][2]
        lead = -offsets[members.index(widest)] % dtype.itemsize
        block = library.empty(((-(-(lead + size) // dtype.itemsize),), (1,), dtype), backends[widest])
        for at, offset in zip(members, offsets, strict=True):
            copies[at] = library.view(block, lead + offset, layouts[at])
            copy_elements(library.address(copies[at]), addresses[at], layouts[at], backends[at])
    return copies

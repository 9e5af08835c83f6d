"""DLPack's capsules for a GPU's memory. NumPy only handles the CPU's, but never reads the elements of one.

So the device in the capsule is rewritten, after NumPy has made it or while NumPy takes it. An array on such an address
only describes memory and keeps it alive: reading it would crash.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

CPU = 1
_VERSIONED, _MAJOR_VERSION = b"dltensor_versioned", 1
_READ_ONLY, _IS_COPIED = 1, 2

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, and so of a DLManagedTensor."""

    _fields_ = (("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2))


class _VersionedTensor(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _anonymous_ = ("tensor",)
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _contents(capsule: object) -> Any:
    name = _name_of(capsule)
    if name not in (_VERSIONED, b"dltensor"):
        raise BufferError(f"its __dlpack__ gave a capsule named {name!r}, not an unused tensor")
    contents: Any = (_VersionedTensor if name == _VERSIONED else _Tensor).from_address(_pointer_of(capsule, name))
    if name == _VERSIONED and contents.version[0] != _MAJOR_VERSION:
        raise BufferError(f"its capsule is of DLPack {contents.version[0]}, not {_MAJOR_VERSION}")
    return contents


def export(values: NDArray[Any], device: tuple[int, int], max_version: Any, is_copy: bool) -> object:
    """A capsule for memory on `device`, which `values` describes as if it were the host's."""
    # Before 2.1, NumPy takes no version. Its TypeError tells the consumer to ask again without one.
    capsule = values.__dlpack__() if max_version is None else values.__dlpack__(max_version=max_version)
    contents = _contents(capsule)
    contents.device[:] = device
    if is_copy and isinstance(contents, _VersionedTensor):
        contents.flags |= _IS_COPIED
    return capsule


class _Disguised:
    """A producer as NumPy is shown it. `max_version` is NumPy's, since that is what must read the capsule."""

    def __init__(self, producer: Any, stream: int) -> None:
        self.producer, self.stream = producer, stream
        self.capsule: object = None

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU, 0

    def __dlpack__(self, *, max_version: Any = None, **options: Any) -> object:
        version = {} if max_version is None else {"max_version": max_version}
        capsule = self.producer.__dlpack__(stream=self.stream, **version)
        self.contents = _contents(capsule)
        self.device, self.capsule = tuple(self.contents.device), capsule
        self.contents.device[:] = CPU, 0
        return capsule


def consume(producer: Any, stream: int) -> tuple[NDArray[Any], bool]:
    """An array that only describes the producer's memory, and whether that may be written to."""
    disguised: Any = _Disguised(producer, stream)
    # The producer's deleter may look at the device, so that is put back in either case.
    try:
        values = np.from_dlpack(disguised)
    except BaseException:
        # NumPy renames a capsule as it takes it, and has then freed its contents.
        if disguised.capsule is not None and _name_of(disguised.capsule).startswith(b"dltensor"):
            disguised.contents.device[:] = disguised.device
        raise
    disguised.contents.device[:] = disguised.device
    return values, not getattr(disguised.contents, "flags", 0) & _READ_ONLY

"""DLPack in both directions. NumPy makes and reads the capsules: those of a GPU, by way of _capsules.py."""

from typing import Any

import numpy as np

from convdrop import _capsules, _host, _sharing
from convdrop._array import Array, Storage
from convdrop._backend import HOST, active_trace
from convdrop._backend.cuda import devices, interop
from convdrop._core.arguments import flag

CPU, CUDA = _capsules.CPU, 2
_NO_SYNCHRONIZATION = -1


def device_of(array: Array) -> tuple[int, int]:
    device = array.storage.backend.device
    return CUDA if device.type == "cuda" else CPU, device.index or 0


def _note_export(array: Array) -> None:
    if any(stride < 0 for stride in array.strides):
        # PyTorch aborts the process on one.
        raise BufferError(f"__dlpack__: strides {array.strides} include a negative one. Export a .clone().")
    _sharing.note_export(array)


def _export_from_gpu(array: Array, stream: Any, max_version: object, copy: bool) -> Any:
    stream = interop.LEGACY_DEFAULT_STREAM if stream is None else stream
    if type(stream) is not int or not (0 < stream < 2**64 or stream == _NO_SYNCHRONIZATION):
        raise ValueError(f"__dlpack__: stream={stream!r} is no CUDA stream. Pass None, -1, 1, 2 or a stream's handle.")
    array = array.copy() if copy else array
    if trace := active_trace():
        trace.note_escape(array, "an export by DLPack")
    _note_export(array)
    storage = array.storage
    # -1 says that the consumer sees to the order itself.
    owner = storage if stream == _NO_SYNCHRONIZATION else interop.lend(storage.backend.device, storage, stream)
    lent = Array(Storage(HOST, owner, storage.writable), array.address, array.shape, array.strides, array.dtype)
    return _capsules.export(_host.handed_over(lent), device_of(array), max_version, copy)


def export(array: Array, stream: object, max_version: object, dl_device: Any, copy: bool | None) -> Any:
    """The capsule of `__dlpack__`."""
    copy = None if copy is None else flag("__dlpack__", "copy", copy)
    device, on_host = array.storage.backend.device, array.storage.backend is HOST
    if not on_host and (dl_device is None or tuple(dl_device) == device_of(array)):
        return _export_from_gpu(array, stream, max_version, bool(copy))
    if dl_device is not None and tuple(dl_device) != (CPU, 0):
        raise BufferError(
            f"__dlpack__: dl_device={dl_device} is not the CPU, (1, 0), or the tensor's own device. "
            "Move the tensor with .to() first."
        )
    if stream not in (None, _NO_SYNCHRONIZATION):
        raise ValueError(f"__dlpack__: stream={stream!r} has no meaning on the CPU. Pass None.")
    if not on_host and copy is False:
        raise BufferError(f"__dlpack__: the tensor is on {device}, so the CPU needs a copy. Leave out copy=False.")
    # Before 2.1, NumPy takes neither keyword. Its TypeError tells the consumer to ask again without them.
    options: dict[str, Any] = {} if max_version is None else {"max_version": max_version}
    if options and (copy or not on_host):
        options["copy"] = True  # NumPy then marks the capsule as a copy
    array = array.copy() if copy and on_host and not options else _host.moved(array, HOST)
    if "copy" not in options:
        _note_export(array)
    return _host.to_numpy(array).__dlpack__(**options)


def is_on_gpu(owner: Any) -> bool:
    return hasattr(owner, "__dlpack_device__") and owner.__dlpack_device__()[0] == CUDA


def share(call: str, owner: Any) -> Array:
    """An array on the same memory. On a GPU, later work waits for the owner's."""
    try:
        if is_on_gpu(owner):
            return _share_gpu(call, owner)
        values = owner if isinstance(owner, np.ndarray) else np.from_dlpack(owner)
    except (BufferError, RuntimeError) as error:
        raise type(error)(
            f"{call}: a {type(owner).__name__} of dtype {getattr(owner, 'dtype', 'unknown')} cannot be shared "
            f"({error}). Pass one that needs no gradient, is float32, float64, int64, uint8 or bool, and is on the "
            "CPU or on a CUDA device."
        ) from error
    return _sharing.imported(_host.share(call, "the array", values))


def _share_gpu(call: str, producer: Any) -> Array:
    _, index = producer.__dlpack_device__()
    backend = devices.backend_for(call, index)
    with backend.context:  # PyTorch exports only from the current device
        values, is_writable = _capsules.consume(producer, interop.LEGACY_DEFAULT_STREAM)
    array = _host.share(call, "the array", values)
    if array.address % array.dtype.itemsize:
        raise ValueError(
            f"{call}: address {array.address:#x} is not a multiple of {array.dtype.itemsize}. Pass a copy."
        )
    array.storage = Storage(backend, interop.WaitingOwner(backend, values), is_writable)
    return _sharing.imported(array)

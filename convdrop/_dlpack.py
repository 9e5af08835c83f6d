"""DLPack on the CPU, in both directions. NumPy makes and reads the capsules."""

from typing import Any

import numpy as np

from convdrop import _host, _sharing
from convdrop._array import Array
from convdrop._backend import HOST
from convdrop._core.arguments import flag

CPU, CUDA = 1, 2
_NO_SYNCHRONIZATION = -1


def device_of(array: Array) -> tuple[int, int]:
    device = array.storage.backend.device
    return CUDA if device.type == "cuda" else CPU, device.index or 0


def export(array: Array, stream: object, max_version: object, dl_device: Any, copy: bool | None) -> Any:
    """The capsule of `__dlpack__`."""
    copy = None if copy is None else flag("__dlpack__", "copy", copy)
    device, on_host = array.storage.backend.device, array.storage.backend is HOST
    if dl_device is None and not on_host:
        raise BufferError(f"__dlpack__: the tensor is on {device}. Use __cuda_array_interface__, or .cpu().")
    if dl_device is not None and tuple(dl_device) != (CPU, 0):
        raise BufferError(f"__dlpack__: dl_device={dl_device} is not the CPU, (1, 0). Use __cuda_array_interface__.")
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
        if any(stride < 0 for stride in array.strides):
            # PyTorch aborts the process on one.
            raise BufferError(f"__dlpack__: strides {array.strides} include a negative one. Export a .clone().")
        _sharing.note_export(array)
    return _host.to_numpy(array).__dlpack__(**options)


def share(call: str, owner: Any) -> Array:
    """An array on the same memory."""
    try:
        values = owner if isinstance(owner, np.ndarray) else np.from_dlpack(owner)
    except (BufferError, RuntimeError) as error:
        raise type(error)(
            f"{call}: a {type(owner).__name__} of dtype {getattr(owner, 'dtype', 'unknown')} cannot be shared "
            f"({error}). Pass one that needs no gradient, is float32, float64, int64, uint8 or bool, and is on the "
            "CPU or has __cuda_array_interface__."
        ) from error
    return _sharing.imported(_host.share(call, "the array", values))

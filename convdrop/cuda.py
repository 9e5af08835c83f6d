"""The CUDA devices, under the names of `torch.cuda`.

A `device` is "cuda", "cuda:1", an index, or None for the current one.
"""

from convdrop._backend.cuda import devices as _devices

__all__ = [
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_name",
    "is_available",
    "memory_allocated",
    "memory_reserved",
    "set_device",
    "synchronize",
]


def is_available() -> bool:
    """Whether tensors can move to "cuda". It never raises; `python -m convdrop info` says what is missing."""
    return _devices.count() > 0


def device_count() -> int:
    """0 if CUDA is not available."""
    return _devices.count()


def current_device() -> int:
    """The index that "cuda" stands for on this thread."""
    return _devices.selection.index


def set_device(device: str | int) -> None:
    """Makes "cuda" stand for another device, on this thread and for convdrop alone."""
    _devices.backend_for("set_device", device)
    _devices.selection.index = _devices.index_of("set_device", device)


def get_device_name(device: str | int | None = None) -> str:
    """The driver's name for the device."""
    return _devices.backend_for("get_device_name", device).context.name


def synchronize(device: str | int | None = None) -> None:
    """Waits for all work on the device. Reading a tensor's values waits by itself."""
    _devices.backend_for("synchronize", device).context.synchronize()


def empty_cache() -> None:
    """Hands the memory that no tensor uses back to the driver, on every device."""
    for backend in list(_devices.started.values()):
        backend.queue.pool.release_idle()


def memory_allocated(device: str | int | None = None) -> int:
    """The bytes that tensors hold, as the pool rounds them."""
    return _devices.backend_for("memory_allocated", device).queue.pool.in_use()


def memory_reserved(device: str | int | None = None) -> int:
    """The bytes that tensors hold and that the pool keeps for reuse."""
    return _devices.backend_for("memory_reserved", device).queue.pool.reserved()

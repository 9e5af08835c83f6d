"""Orders convdrop's work with another library's, on memory that the two share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from convdrop._backend.cuda import driver
from convdrop._backend.cuda.devices import backend_for, why_unavailable

if TYPE_CHECKING:
    from convdrop._backend.cuda.backend import CudaBackend

LEGACY_DEFAULT_STREAM, _PER_THREAD_STREAM = 1, 2  # as DLPack and `__cuda_array_interface__` number them


class WaitingOwner:
    """Keeps memory alive that two libraries use on different streams.

    It waits for the device before it lets go, since the library that allocated the memory may reuse it at once.
    """

    def __init__(self, backend: CudaBackend, owner: object) -> None:
        self.context, self.owner = backend.context, owner

    def __del__(self) -> None:
        if driver.can_clean_up():
            self.context.synchronize()


def borrow(call: str, owner: object, address: int | None, interface: Mapping[str, Any]) -> tuple[CudaBackend, object]:
    """The backend that has `address`, and what must live as long as the memory is in use.

    Later work waits for the owner's pending work. An empty array has no address, and gets the current device.
    """
    stream = interface.get("stream")
    if stream is not None and (not isinstance(stream, int) or not 0 < stream < 2**64):
        raise ValueError(f"{call}: the array's stream is {stream!r}. It must be None, 1, 2 or a stream's handle.")
    if address is None:
        return backend_for(call, None), owner
    backend = _backend_holding(call, address)
    # From version 3, naming no stream says that nothing is pending. PyTorch's is version 2, and never names one.
    is_settled = stream is None and interface.get("version", 0) >= 3 and not hasattr(owner, "__dlpack__")
    if is_settled or stream == LEGACY_DEFAULT_STREAM:
        return backend, owner
    with backend.context:
        if stream is not None:
            driver.wait_for_stream(stream)
        elif not _ordered_by_dlpack(owner):
            backend.context.synchronize()
    return backend, WaitingOwner(backend, owner)


def lend(device: object, owner: object, stream: int) -> object:
    """Makes a consumer's stream wait for ours. Gives what must live as long as the consumer has the memory."""
    if stream in (LEGACY_DEFAULT_STREAM, _PER_THREAD_STREAM):
        return owner
    backend = backend_for("__dlpack__", device)
    with backend.context:
        driver.wait_for_stream(0, stream)
    return WaitingOwner(backend, owner)


def _backend_holding(call: str, address: int) -> CudaBackend:
    if reason := why_unavailable():
        raise RuntimeError(f"{call}: CUDA is not available: {reason}")
    index = driver.device_holding(address)
    if index is None:
        # A driver may want a context before it answers. Making one costs memory, so it is not the first try.
        with backend_for(call, None).context:
            index = driver.device_holding(address)
    if index is None:
        raise ValueError(f"{call}: address {address:#x} is on no CUDA device. Check that the array is still alive.")
    return backend_for(call, index)


def _ordered_by_dlpack(owner: Any) -> bool:
    """Asks the owner to make our stream wait for its own. Its device must be current, or PyTorch declines."""
    if not hasattr(owner, "__dlpack__"):
        return False
    try:
        owner.__dlpack__(stream=LEGACY_DEFAULT_STREAM)  # an unused capsule frees itself
    except (BufferError, NotImplementedError, RuntimeError, TypeError, ValueError):
        return False
    return True

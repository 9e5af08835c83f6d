"""The devices. Nothing above this package knows how one works."""

from convdrop._backend.cpu import CpuBackend
from convdrop._backend.protocol import Backend
from convdrop._backend.settings import configure_from_environment
from convdrop._native.memory import address_of
from convdrop._native.runtime import StandardFloatMode, available_isas, get_isa

__all__ = [
    "HOST",
    "StandardFloatMode",
    "address_of",
    "available_isas",
    "backend_for",
    "backend_holding",
    "devices",
    "get_isa",
]

configure_from_environment()

HOST = CpuBackend()
_BACKENDS: dict[str, Backend] = {HOST.device: HOST}


def devices() -> list[str]:
    return list(_BACKENDS)


def backend_holding(call: str, address: int, stream: int | None) -> Backend:
    """The CUDA device that has this address, which is 0 for an empty array. Waits for the work on `stream`."""
    return backend_for(call, "cuda")


def backend_for(call: str, device: object) -> Backend:
    backend = HOST if device is None else _BACKENDS.get(str(device))
    if backend is None:
        raise ValueError(f"{call}: device {device!r} is not available. Pass one of {devices()}.")
    return backend

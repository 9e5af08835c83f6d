"""One backend for each device, made on first use, and each thread's current device."""

from __future__ import annotations

import operator
import threading
from typing import TYPE_CHECKING

from convdrop._backend.cuda import driver
from convdrop._native.device_memory import OnStream

if TYPE_CHECKING:
    from convdrop._backend.cuda.backend import CudaBackend

started: dict[int, CudaBackend] = {}
_starting = threading.Lock()


class _CurrentDevice(threading.local):
    index = 0


selection = _CurrentDevice()


def count() -> int:
    """0 if CUDA cannot be used, whatever the reason."""
    return 0 if why_unavailable() else driver.device_count()


def why_unavailable() -> str | None:
    try:
        driver.device_count()
    except Exception as error:
        return str(error)
    return None


def index_of(call: str, device: object) -> int:
    """For "cuda", "cuda:1" or 1. None is the current device."""
    if device is None or str(device) == "cuda":
        return selection.index
    kind, _, digits = str(device).partition(":")
    if kind == "cuda" and digits.isascii() and digits.isdigit():
        return int(digits)
    if hasattr(device, "__index__") and not isinstance(device, bool):
        return operator.index(device)
    raise ValueError(f"{call}: {device!r} is not a CUDA device. Pass 'cuda', a name such as 'cuda:0', or an index.")


def backend_for(call: str, device: object) -> CudaBackend:
    index = index_of(call, device)
    if index in started and not driver.is_forked():
        return started[index]
    # Here, so that a program that stays on the CPU never loads the planners.
    from convdrop._backend.cuda.backend import CudaBackend

    try:
        devices = driver.device_count()
        if not 0 <= index < devices:
            raise ValueError(f"{call}: device 'cuda:{index}' does not exist. Pass an index from 0 to {devices - 1}.")
        with _starting:
            if index not in started:
                started[index] = CudaBackend(index)
    except driver.UnavailableError as error:
        raise RuntimeError(f"{call}: CUDA is not available: {error}") from None
    return started[index]


def on_stream(call: str, device: object, stream: int) -> OnStream:
    """A `with` block in which this thread's work on the device goes to another library's stream."""
    return OnStream(backend_for(call, device).queue.pool, stream)

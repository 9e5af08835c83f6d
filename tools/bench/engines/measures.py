"""The time of one call, and the process's resident memory."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Call = Callable[[], Any]


def resident_mb(field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def peak_mb(call: Call) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    call()
    return resident_mb("VmHWM")


def settled_mb() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident_mb()


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start

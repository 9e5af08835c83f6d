"""The CPU's thread count and instruction set. Neither changes a result."""

import math
import os
import warnings
from pathlib import Path

from convdrop._arguments import integer
from convdrop._native import runtime


def get_num_threads() -> int:
    """The most threads that one call uses. It is 1 in the child of a `fork`, and in a build without OpenMP."""
    return runtime.get_num_threads()


def set_num_threads(count: int, /) -> None:
    """Sets the most threads that one call uses, for the whole process. Other OpenMP users keep their own count."""
    count = integer("set_num_threads", "the count", count)
    if not 1 <= count <= runtime.MAX_THREADS:
        raise ValueError(f"set_num_threads: {count} is out of range. Pass a count from 1 to {runtime.MAX_THREADS}.")
    if count > 1 and not runtime.HAS_OPENMP:
        warnings.warn("set_num_threads: convdrop was built without OpenMP, so it stays on one thread.", stacklevel=2)
    runtime.set_num_threads(count)


def cgroup_cpus(root: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The CPUs' worth of time that a container allows, under cgroup v2 or v1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0 and period > 0:
            return math.ceil(quota / period)
    return None


def default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, cgroup_cpus() or cpus)


def configure_from_environment() -> None:
    available = runtime.available_isas()
    isa = os.environ.get("CONVDROP_ISA", "").strip().lower() or available[0]
    if isa not in available:
        raise RuntimeError(
            f"CONVDROP_ISA={isa} is not an instruction set that this CPU can run. "
            f"Set it to one of {', '.join(available)}, or unset it to use the fastest."
        )
    runtime.set_isa(isa)
    runtime.set_num_threads(min(default_threads(), runtime.MAX_THREADS))

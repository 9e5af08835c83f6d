"""A launch that is planned once for a layout, and the limits that it is planned and run under."""

import struct
from typing import NamedTuple

from convdrop._backend.cuda.constants import THREADS
from convdrop._core.counts import ceil_div

Fields = tuple[int, ...]

INT32_LIMIT = 2**31  # counts and offsets below it fit the 32-bit kernels


class Launch(NamedTuple):
    """A parameter struct starts with what changes from call to call, such as addresses. `fixed` is the rest."""

    module: str  # a file of gpu/, without its suffix
    kernel: str
    blocks: int
    threads: int
    fixed: bytes


def words(*fields: int) -> bytes:
    """Modulo 2^64, so that a field may be signed or unsigned."""
    return struct.pack(f"{len(fields)}Q", *[field & 0xFFFF_FFFF_FFFF_FFFF for field in fields])


def half_words(*fields: int) -> bytes:
    """As `words` in 32 bits, filled up to a whole word."""
    count = len(fields)
    return struct.pack(f"{count}I{count % 2 * 4}x", *[field & 0xFFFF_FFFF for field in fields])


def over_threads(module: str, kernel: str, count: int, *fixed: int) -> Launch:
    """A launch of at least `count` threads, in blocks of the usual size."""
    return Launch(module, kernel, ceil_div(count, THREADS), THREADS, words(*fixed))


class Budget(NamedTuple):
    """Tests shrink the limits and force each kernel, so that quick cases cross every edge."""

    grid: int = 2**31 - 1  # blocks in one launch
    scratch: int = 128 << 20  # bytes of a weight gradient's partial sums
    # A tile's name, "direct", "depthwise" or, for the 64-bit elementwise and depthwise kernels, "general".
    kernel: str | None = None

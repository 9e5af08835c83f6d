"""Arithmetic on counts and sizes."""

from collections.abc import Callable
from math import isqrt

from convdrop._core.counts import ceil_div, round_up

CACHE_LINE = 64
_ALIASING_PITCH = 512  # rows that lie a multiple of this apart fall into few of L1's sets
_SEARCH_PRECISION = 16  # `largest` stops within one part in this many


def whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def spread(pitch: int) -> int:
    """A row pitch of at least `pitch` bytes that spreads a column over the cache's sets."""
    return pitch + CACHE_LINE if pitch % _ALIASING_PITCH == 0 else pitch


def even_block(size: int, most: int, multiple: int) -> int:
    """The block size, a multiple of `multiple`, that cuts `size` most evenly into blocks of at most about `most`."""
    if size <= most:
        return size
    blocks = ceil_div(size, max(1, most // multiple) * multiple)
    return min(size, round_up(ceil_div(size, blocks), multiple))


def largest(limit: int, fits: Callable[[int], bool]) -> int:
    """Close to the largest count up to `limit` that fits, or 1."""
    if fits(limit):
        return limit
    low = 1
    while limit > low + 1 + low // _SEARCH_PRECISION:
        middle = max(low + 1, isqrt(low * limit))
        low, limit = (middle, limit) if fits(middle) else (low, middle)
    return low

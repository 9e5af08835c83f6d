"""Launches gpu/common/pairwise.cu, which merges chunks."""

import struct
from functools import lru_cache

from convdrop._backend.cuda.common.sizes import ceil_div
from convdrop._backend.cuda.common.strided import ThreadLoop, divisors, nest, volume
from convdrop._backend.cuda.launch import Launch, over_threads
from convdrop._backend.cuda.queue import Queue
from convdrop._backend.cuda.source import MERGE_RADIX
from convdrop._core.dtypes import DType

_ADDRESSES = struct.Struct("2Q")


@lru_cache(maxsize=1024)
def _plan(count: int, size: int, loops: tuple[ThreadLoop, ...] | None) -> Launch:
    loops = loops or (ThreadLoop(size, (1, 1)),)
    threads = volume(loops) * ceil_div(count, MERGE_RADIX)
    return over_threads("common/pairwise", "merge", threads, count, size, *divisors(volume(loops)), *nest(loops, 2))


def merge(
    queue: Queue,
    dtype: DType,
    target: int,
    source: int,
    count: int,
    size: int,
    loops: tuple[ThreadLoop, ...] | None = None,
) -> None:
    """Merges `count` chunks of `size` elements. `loops` run over the target and a chunk, where their layouts differ."""
    if count <= MERGE_RADIX:
        queue.run(_plan(count, size, loops), dtype, _ADDRESSES.pack(target, source))
        return
    trees = ceil_div(count, MERGE_RADIX)
    roots = queue.pool.allocate(trees * size * dtype.itemsize)
    queue.run(_plan(count, size, None), dtype, _ADDRESSES.pack(roots.address, source))
    merge(queue, dtype, target, roots.address, trees, size, loops)

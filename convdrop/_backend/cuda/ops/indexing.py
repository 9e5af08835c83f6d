"""Plans and launches gpu/ops/indexing.cu and gpu/ops/sort.cu."""

from functools import lru_cache
from math import prod

from convdrop._backend.cuda.common.sizes import ceil_div
from convdrop._backend.cuda.common.strided import divisors, loops_in_memory_order, loops_over, nest
from convdrop._backend.cuda.launch import Launch, over_threads, words
from convdrop._backend.cuda.queue import Queue
from convdrop._backend.protocol import Operand
from convdrop._core.dtypes import DType, int64
from convdrop._core.layout import Shape, Strides

_FIRST_RUN = 32


@lru_cache(maxsize=1024)
def _plan(kernel: str, shape: Shape, strides: tuple[Strides, Strides, Strides]) -> Launch:
    # A gather may run in any order. A scatter's order decides which value stays, and how a sum rounds.
    loops = (
        loops_in_memory_order(shape, strides)
        if kernel == "gather"
        else loops_over(shape, strides, reversed(range(len(shape))))
    )
    return over_threads("ops/indexing", kernel, prod(shape), *nest(loops, 3))


def gather(queue: Queue, out: Operand, source: Operand, offsets: Operand) -> None:
    launch = _plan("gather", out.shape, (out.strides, source.strides, offsets.strides))
    queue.run(launch, out.dtype, words(out.address, source.address, offsets.address, 0, 0, 0))


def scatter(queue: Queue, target: Operand, values: Operand, offsets: Operand, add: bool) -> None:
    count, strides = prod(values.shape), (values.strides, target.strides, offsets.strides)
    targets, order = queue.pool.allocate(8 * count), queue.pool.allocate(8 * count)
    operands = words(values.address, target.address, offsets.address, targets.address, order.address, add)
    queue.run(_plan("find_targets", values.shape, strides), target.dtype, operands)
    argsort(queue, int64, order.address, targets.address, 1, count)
    queue.run(_plan("scatter", values.shape, strides), target.dtype, operands)


def argsort(queue: Queue, dtype: DType, out: int, keys: int, rows: int, length: int) -> None:
    merges = (ceil_div(length, _FIRST_RUN) - 1).bit_length()
    spare = queue.pool.allocate(8 * rows * length if merges else 0)
    # Passes go back and forth, and the last must end in `out`.
    written, read = (spare.address, out) if merges % 2 else (out, spare.address)
    launch = over_threads("ops/sort", "sort_runs", rows * length, rows, *divisors(length))
    queue.run(launch, dtype, words(written, read, keys, _FIRST_RUN))
    for level in range(merges):
        written, read = read, written
        queue.run(launch._replace(kernel="merge_runs"), dtype, words(written, read, keys, _FIRST_RUN << level))

"""Plans and launches gpu/ops/reduce.cu."""

import struct
from collections.abc import Sequence
from functools import lru_cache

from convdrop._backend.cuda import source
from convdrop._backend.cuda.common import pairwise
from convdrop._backend.cuda.common.sizes import ceil_div
from convdrop._backend.cuda.common.strided import divisors, loops_over, nest, volume
from convdrop._backend.cuda.launch import Launch, over_threads
from convdrop._backend.cuda.ops import moments
from convdrop._backend.cuda.queue import Queue
from convdrop._backend.protocol import Operand
from convdrop._core.layout import Shape, Strides, broadcast_strides

_TERM_OPERANDS = 4
_ADDRESSES = struct.Struct(f"{1 + _TERM_OPERANDS}Q")


@lru_cache(maxsize=1024)
def _plan(
    term: str, shape: Shape, out: tuple[Shape, Strides], layouts: tuple[tuple[Shape, Strides], ...]
) -> tuple[Launch, int, int]:
    """The launch, and the numbers of chunks and of results."""
    strides, inward = [broadcast_strides(*layout, shape) for layout in layouts], range(len(shape) - 1, -1, -1)
    kept = loops_over(shape, strides, sorted((axis for axis in inward if out[0][axis] > 1), key=out[1].__getitem__))
    reduced = loops_over(shape, strides, (axis for axis in inward if out[0][axis] == 1))
    chunks, results = ceil_div(volume(reduced), source.constant("kSumChunk")), volume(kept)
    along_results = results > 1 and abs(kept[0].strides[0]) < abs(reduced[0].strides[0])
    fixed = (
        chunks * results,
        along_results,
        *divisors(results),
        *nest(kept, _TERM_OPERANDS),
        *nest(reduced, _TERM_OPERANDS),
    )
    return (
        over_threads("ops/reduce", f"sum_{term}", chunks * results * source.constant("kSumLanes"), *fixed),
        chunks,
        results,
    )


def sum_term(queue: Queue, term: str, out: Operand, shape: Shape, operands: Sequence[Operand]) -> None:
    if term in moments.RESCALINGS:
        moments.rescale(queue, term, out, shape, operands)
    elif term == "mean":
        _add_up(queue, "copy", out, shape, operands)
        moments.take_means(queue, out, shape, operands[0])
    else:
        _add_up(queue, term, out, shape, operands)


def _add_up(queue: Queue, term: str, out: Operand, shape: Shape, operands: Sequence[Operand]) -> None:
    operands = [*operands, *[operands[0]] * (_TERM_OPERANDS - len(operands))]
    layouts, addresses = tuple([(each.shape, each.strides) for each in operands]), [each.address for each in operands]
    launch, chunks, results = _plan(term, shape, (out.shape, out.strides), layouts)
    if chunks == 1:
        queue.run(launch, out.dtype, _ADDRESSES.pack(out.address, *addresses))
        return
    sums = queue.pool.allocate(chunks * results * out.dtype.itemsize)
    queue.run(launch, out.dtype, _ADDRESSES.pack(sums.address, *addresses))
    pairwise.merge(queue, out.dtype, out.address, sums.address, chunks, results)

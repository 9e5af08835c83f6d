"""Chooses a kernel for the weight gradient, launches it on each chunk, and merges the chunks."""

import struct
from functools import lru_cache
from math import prod
from typing import NamedTuple

from convdrop._backend.cuda.common import pairwise
from convdrop._backend.cuda.common.strided import ThreadLoop, loops_in_memory_order
from convdrop._backend.cuda.conv import depthwise_weight_grad, direct_weight_grad, igemm_weight_grad
from convdrop._backend.cuda.conv.chunks import WeightGradProblem
from convdrop._backend.cuda.conv.problem import OperandStrides
from convdrop._backend.cuda.launch import Launch
from convdrop._backend.cuda.queue import Queue
from convdrop._backend.protocol import Operand
from convdrop._core.geometry import Geometry
from convdrop._core.layout import dense_strides

_OPERANDS = struct.Struct("4Q")


def _plan_chunk(
    problem: WeightGradProblem, itemsize: int, multiprocessors: int, forced: str | None
) -> tuple[Launch, int]:
    """The launch for one chunk, and the pitch of its sums."""
    if not igemm_weight_grad.fits(problem) or forced == "direct":
        return direct_weight_grad.plan(problem), problem.channels
    narrow = problem.channels < 3 or problem.out_channels <= 8
    if forced == "depthwise" or (narrow and forced is None):
        return depthwise_weight_grad.plan(problem, itemsize) or direct_weight_grad.plan(problem), problem.channels
    return igemm_weight_grad.plan(problem, itemsize, multiprocessors, forced), igemm_weight_grad.pitch_of(problem)


class _ChunkLaunches(NamedTuple):
    launch: Launch  # of one chunk
    chunks: int
    size: int  # of one chunk's sums
    to_weight: tuple[ThreadLoop, ...]


@lru_cache(maxsize=1024)
def plan(
    geometry: Geometry, strides: OperandStrides, itemsize: int, multiprocessors: int, forced: str | None
) -> _ChunkLaunches:
    problem = WeightGradProblem(geometry, strides)
    launch, pitch = _plan_chunk(problem, itemsize, multiprocessors, forced)
    shape = (geometry.out_channels, pitch, *geometry.kernel)
    sums = dense_strides(shape, (0, *range(2, len(shape)), 1))
    return _ChunkLaunches(
        launch, problem.chunks, prod(shape), tuple(loops_in_memory_order(geometry.weight_shape, (strides[1], sums)))
    )


def weight_grad(queue: Queue, w: Operand, x: Operand, y: Operand, geometry: Geometry) -> None:
    dtype, strides = x.dtype, (x.strides, w.strides, y.strides)
    launch, chunks, size, to_weight = plan(
        geometry, strides, dtype.itemsize, queue.context.multiprocessors, queue.budget.kernel
    )
    _sum_chunks(queue, launch, size, x, y, range(chunks), w.address, to_weight)


def _sum_chunks(
    queue: Queue,
    launch: Launch,
    size: int,
    x: Operand,
    y: Operand,
    chunks: range,
    target: int,
    loops: tuple[ThreadLoop, ...] | None,
) -> None:
    """Chunks whose sums exceed the scratch are split where the merge's own tree is."""
    size_in_bytes = size * x.dtype.itemsize
    split = len(chunks) > max(2, queue.budget.scratch // size_in_bytes)
    count = 2 if split else len(chunks)
    sums = queue.pool.allocate(count * size_in_bytes)
    if split:
        half = 1 << (len(chunks) - 1).bit_length() - 1
        _sum_chunks(queue, launch, size, x, y, chunks[:half], sums.address, None)
        _sum_chunks(queue, launch, size, x, y, chunks[half:], sums.address + size_in_bytes, None)
    else:
        operands = _OPERANDS.pack(sums.address, x.address, y.address, chunks.start)
        queue.run(launch._replace(blocks=launch.blocks * count), x.dtype, operands)
    pairwise.merge(queue, x.dtype, target, sums.address, count, size, loops)

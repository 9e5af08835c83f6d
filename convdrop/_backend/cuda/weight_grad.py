"""Plans and launches gpu/weight_grad.cu."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

from convdrop._backend.cuda import pairwise, source
from convdrop._backend.cuda.launch import Fields, Launch, Loop, divisors, loops_in_memory_order, over_threads, words
from convdrop._backend.cuda.queue import Queue
from convdrop._backend.cuda.source import PATCH_BYTES, THREADS
from convdrop._backend.cuda.tiles import LARGEST_COORDINATE, ceil_div, choose_tile, round_up
from convdrop._backend.cuda.volume import OperandStrides, three_axes
from convdrop._backend.protocol import Operand
from convdrop._core.geometry import Geometry
from convdrop._core.layout import dense_strides

_OPERANDS = struct.Struct("4Q")


class _Problem:
    """The `WeightGrad` of gpu/weight_grad.cu."""

    def __init__(self, geometry: Geometry, strides: OperandStrides) -> None:
        self.groups, self.outs = geometry.groups, geometry.out_channels // geometry.groups
        self.channels, self.taps = geometry.in_channels // geometry.groups, prod(geometry.kernel)
        self.positions, self.axes = geometry.batch * prod(geometry.output_size), three_axes(geometry, strides)
        self.leading_strides = (*strides[0][:2], *strides[2][:2])
        self.chunk = source.constant("kWeightGradChunk")
        self.chunks = ceil_div(self.positions, self.chunk)

    def fields(self, pitch: int) -> Fields:
        fields = [
            self.positions,
            self.groups,
            self.channels,
            self.outs,
            self.taps,
            *self.leading_strides,
            *divisors(pitch),
        ]
        for axis in self.axes:
            fields += axis.inputs, axis.x_stride, axis.y_stride, axis.stride, axis.padding, axis.dilation
            fields += divisors(axis.outputs, axis.kernel, axis.padded)
        return tuple(fields)

    def span(self, positions: int) -> int:
        """The most of the padded input, taken as one line, that so many consecutive positions read."""
        span, step, inner_positions, covered = 1, 1, 1, 0
        for axis in reversed(self.axes):
            # Each move along this axis also skips what the inner axes left over.
            span += axis.reach * step + ceil_div(positions - 1, inner_positions) * max(axis.stride * step - covered, 0)
            covered, inner_positions = axis.outputs * axis.stride * step, inner_positions * axis.outputs
            step *= axis.padded
        return span + ceil_div(positions - 1, inner_positions) * max(step - covered, 0)


class _Patches(NamedTuple):
    chains: int
    slab: int
    groups: int
    outs: int


def _patch_options(problem: _Problem, itemsize: int) -> Iterator[_Patches]:
    """For each length of slab, as many chains as the block's threads and shared memory allow."""
    room, rows = PATCH_BYTES // itemsize, problem.taps * problem.channels
    for slab in (problem.chunk >> halvings for halvings in range(5)):
        x_room, g_room = problem.channels * (problem.span(slab) | 1), slab | 1
        outs = min(problem.outs, THREADS // rows, (room - x_room) // g_room)
        if outs > 0:
            whole_groups = min(problem.groups, THREADS // (rows * outs), room // (x_room + outs * g_room))
            groups = whole_groups if outs == problem.outs else 1
            yield _Patches(groups * outs * rows, slab, groups, outs)


def _plan_patches(problem: _Problem, itemsize: int) -> Launch | None:
    # A shorter slab has room for more chains, but stages its overlap with the next more often.
    best = max(_patch_options(problem, itemsize), key=lambda each: (min(each.chains, 96), each.slab), default=None)
    if best is None:
        return None
    columns, groups = ceil_div(problem.outs, best.outs), ceil_div(problem.groups, best.groups)
    counts = divisors(problem.taps * problem.channels, best.outs, columns, groups)
    # Odd pitches spread the channels over the banks.
    staging = best.groups, best.slab, problem.span(best.slab) | 1, best.slab | 1, problem.span(1)
    fixed = words(*problem.fields(problem.channels), *counts, *staging)
    return Launch("weight_grad", "chunk_patches", columns * groups, THREADS, fixed)


def _plan_direct(problem: _Problem) -> Launch:
    rows, quads = problem.taps * problem.channels, ceil_div(problem.outs, 4)
    threads = problem.groups * quads * rows
    counts = divisors(ceil_div(threads, THREADS), rows, quads)
    return over_threads("weight_grad", "chunk_direct", threads, *problem.fields(problem.channels), *counts)


def _plan_chunk(problem: _Problem, itemsize: int, multiprocessors: int, forced: str | None) -> tuple[Launch, int]:
    """The launch for one chunk, and the pitch of its sums."""
    pitch, narrow = round_up(problem.channels, 4), problem.channels < 3 or problem.outs <= 8
    rows = problem.taps * pitch
    fits = all(axis.fits_a_tile for axis in problem.axes) and max(rows, problem.outs) < LARGEST_COORDINATE
    if not fits or forced == "direct":
        return _plan_direct(problem), problem.channels
    if forced == "depthwise" or (narrow and forced is None):
        return _plan_patches(problem, itemsize) or _plan_direct(problem), problem.channels
    depth, products = min(problem.positions, problem.chunk), problem.groups * problem.chunks
    tile = choose_tile(itemsize, rows, problem.outs, depth, products, multiprocessors, forced)
    counts = ceil_div(rows, tile.rows), ceil_div(problem.outs, tile.columns), problem.groups
    fixed = words(*problem.fields(pitch), *divisors(*counts))
    return Launch("weight_grad", f"chunk_{tile.name}", prod(counts), tile.threads, fixed), pitch


class _Plan(NamedTuple):
    launch: Launch  # of one chunk
    chunks: int
    size: int  # of one chunk's sums
    to_weight: tuple[Loop, ...]


@lru_cache(maxsize=1024)
def plan(geometry: Geometry, strides: OperandStrides, itemsize: int, multiprocessors: int, forced: str | None) -> _Plan:
    problem = _Problem(geometry, strides)
    launch, pitch = _plan_chunk(problem, itemsize, multiprocessors, forced)
    shape = (geometry.out_channels, pitch, *geometry.kernel)
    sums = dense_strides(shape, (0, *range(2, len(shape)), 1))
    return _Plan(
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
    loops: tuple[Loop, ...] | None,
) -> None:
    """Chunks whose sums exceed the workspace are split where the merge's own tree is."""
    size_in_bytes = size * x.dtype.itemsize
    split = len(chunks) > max(2, queue.budget.workspace // size_in_bytes)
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

"""Chooses a kernel for the forward convolution or the input gradient, and launches it."""

import struct
from functools import lru_cache
from typing import NamedTuple

from convdrop._backend.cuda.conv import depthwise, direct, igemm
from convdrop._backend.cuda.conv.panels import WeightPacking
from convdrop._backend.cuda.conv.problem import OperandStrides
from convdrop._backend.cuda.conv.window import GatherWindow
from convdrop._backend.cuda.launch import Launch
from convdrop._backend.cuda.queue import Queue
from convdrop._backend.protocol import Operand
from convdrop._core.geometry import Geometry

_VECTOR_BYTES = 16
_MOST_DIRECT_OUT_CHANNELS = 8
_OPERANDS, _ADDRESS = struct.Struct("4Qq"), struct.Struct("Q")


class _GatherLaunches(NamedTuple):
    launch: Launch
    pack: Launch | None = None
    packed_elements: int = 0


@lru_cache(maxsize=1024)
def plan(
    forward: bool,
    geometry: Geometry,
    strides: OperandStrides,
    itemsize: int,
    aligned: bool,
    multiprocessors: int,
    forced: str | None,
) -> _GatherLaunches:
    window = GatherWindow(forward, geometry, strides)
    narrow = window.out_channels <= _MOST_DIRECT_OUT_CHANNELS
    if window.channels == 1 and (forced == "depthwise" or (narrow and forced is None)):
        return _GatherLaunches(depthwise.plan(window))
    packing = WeightPacking(window)
    if not igemm.fits(window, packing) or forced == "direct" or (narrow and forced is None):
        launch = direct.plan(window, packing)
    else:
        launch = igemm.plan(window, packing, itemsize, aligned, multiprocessors, forced)
    return _GatherLaunches(launch, packing.plan(launch.module), packing.elements)


def convolve(
    queue: Queue, forward: bool, x: Operand, w: Operand, y: Operand, bias: Operand | None, geometry: Geometry
) -> None:
    dtype, strides, (target, source) = x.dtype, (x.strides, w.strides, y.strides), (y, x) if forward else (x, y)
    launch, pack, elements = plan(
        forward,
        geometry,
        strides,
        dtype.itemsize,
        source.address % _VECTOR_BYTES == 0,
        queue.context.multiprocessors,
        queue.budget.kernel,
    )
    extra = (0, 0) if bias is None else (bias.address, bias.strides[0])
    operands = _OPERANDS.pack(target.address, source.address, w.address, *extra)
    if pack is not None:
        packed = queue.pool.allocate(elements * dtype.itemsize)
        operands = _ADDRESS.pack(packed.address) + operands
        queue.run(pack, dtype, operands)
    queue.run(launch, dtype, operands)

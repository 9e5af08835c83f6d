"""Plans gpu/ops/dropout.cu."""

from functools import lru_cache
from math import prod

from convdrop._backend.cuda.common.strided import ThreadLoop, loops_in_memory_order, nest, quad_axis, volume
from convdrop._backend.cuda.constants import constant
from convdrop._backend.cuda.launch import Launch, over_threads
from convdrop._backend.cuda.plan import DeviceOperand, Plan
from convdrop._backend.protocol import Draw, Mask
from convdrop._core.counts import ceil_div
from convdrop._core.layout import Shape, Strides, dense_strides

_ROW_QUADS = constant("ops/dropout.cu", "kRowQuads")


# The backend keeps no plan that draws, so the costly part is kept here.
@lru_cache(maxsize=1024)
def _launch(shape: Shape, out_strides: Strides, x_strides: Strides) -> Launch:
    along_memory, *loops = loops_in_memory_order(shape, (out_strides, x_strides, dense_strides(shape)))
    along_stream = next((loop for loop in loops if loop.strides[2] == 1), None)
    kernel, repeats = ("dropout_rows", _ROW_QUADS) if along_stream is None else ("dropout_squares", 1)
    loops = [loop for loop in loops if loop is not along_stream]
    sides = along_memory, along_stream or ThreadLoop(1, (0, 0, 0))
    threads = ceil_div(volume(loops) * prod(ceil_div(side.size, 4) for side in sides), repeats)
    return over_threads("ops/dropout", kernel, threads, *quad_axis(sides[0]), *quad_axis(sides[1]), *nest(loops, 3))


def dropout(plan: Plan, out: DeviceOperand, x: DeviceOperand, mask: Mask) -> None:
    launch = _launch(x.shape, out.strides, x.strides)
    plan.add(launch, x.dtype, out.address, x.address, *mask.draw, mask.first, mask.threshold, float(mask.scale))


def draw(plan: Plan, out: DeviceOperand, draw: Draw, normal: bool) -> None:
    count = prod(out.shape)
    plan.add(over_threads("ops/dropout", "draw", ceil_div(count, 2), count, normal), out.dtype, out.address, *draw)

"""The CPU backend: hands operands to the modules of pyx/."""

from functools import lru_cache
from math import prod

from convdrop._backend.protocol import Device, Draw, Mask, Memory, Operand
from convdrop._geometry import Geometry
from convdrop._layout import Shape, Strides
from convdrop._native import dropout, elementwise, memory, planner, reduce, runtime


@lru_cache(maxsize=1024)
def _plan(
    primitive: str,
    geometry: Geometry,
    strides: tuple[Strides, Strides, Strides],
    itemsize: int,
    isa: str,  # the planner reads it from the runtime; it is here for the cache's key
    threads: int,
    budget: planner.Budget,
    may_skip: bool,
) -> "planner.Plan":
    return planner.plan(primitive, geometry, *strides, itemsize, threads, budget, may_skip)


class CpuBackend:
    def __init__(self) -> None:
        self.device = Device("cpu")
        self.budget = planner.Budget()

    def allocate(self, size: int) -> Memory:
        return memory.empty(size)

    def elementwise(self, name: str, out: Operand, a: Operand, b: Operand) -> None:
        if a.dtype != out.dtype:
            name = "convert"
        size = out.dtype.itemsize
        elementwise.apply(name, size, out.shape, out.address, out.strides, a.address, a.strides, b.address, b.strides)

    def sum(self, out: Operand, x: Operand, axes: Shape) -> None:
        shape, strides = tuple(x.shape[axis] for axis in axes), tuple(x.strides[axis] for axis in axes)
        reduce.sum(x.dtype.itemsize, out.shape, out.address, out.strides, x.address, x.strides, shape, strides)

    def conv_forward(self, y: Operand, x: Operand, w: Operand, bias: Operand | None, geometry: Geometry) -> None:
        extra = () if bias is None else (bias.address, bias.strides[0])
        self._convolve("forward", geometry, x, w, y, (y.address, x.address, w.address, *extra))

    def conv_input_grad(self, x: Operand, y: Operand, w: Operand, bias: Operand | None, geometry: Geometry) -> None:
        extra = () if bias is None else (bias.address, bias.strides[0])
        self._convolve("input_grad", geometry, x, w, y, (x.address, y.address, w.address, *extra))

    def conv_weight_grad(self, w: Operand, x: Operand, y: Operand, geometry: Geometry) -> None:
        self._convolve("weight_grad", geometry, x, w, y, (w.address, x.address, y.address))

    def _convolve(self, primitive: str, geometry: Geometry, x: Operand, w: Operand, y: Operand, run: Shape) -> None:
        strides, isa, threads = (x.strides, w.strides, y.strides), runtime.get_isa(), runtime.get_num_threads()
        # A plan that skips padded taps gives up on an Inf or NaN, which the zeros must be multiplied by.
        for may_skip in (True, False):
            if _plan(primitive, geometry, strides, x.dtype.itemsize, isa, threads, self.budget, may_skip).run(*run):
                return

    def dropout(self, out: Operand, x: Operand, mask: Mask) -> None:
        stream = (*mask.draw, mask.first, mask.threshold, mask.scale)
        dropout.dropout(x.dtype.itemsize, x.shape, out.address, out.strides, x.address, x.strides, *stream)

    def draw(self, out: Operand, draw: Draw, normal: bool) -> None:
        dropout.draw(out.dtype.itemsize, out.address, prod(out.shape), normal, *draw)

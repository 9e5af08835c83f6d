"""The CPU backend: hands operands to the modules of pyx/."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop._backend.cpu import planner, requests, scatter
from convdrop._backend.cpu.runner import make_runnable
from convdrop._backend.protocol import ConvPass, ConvRun, Device, Draw, Mask, Memory, Operand, PoolMode, Span
from convdrop._dtypes import DType
from convdrop._geometry import Geometry
from convdrop._layout import Shape
from convdrop._native import dropout, elementwise, indexing, memory, normalize, pool, reduce, repeats, rescale, runtime


@lru_cache(maxsize=1024)
def _runnable(*request: Any) -> ConvRun:
    return make_runnable(requests.Request(*request).plan())


def _as_numpy(row_major: Operand) -> NDArray[Any]:
    room = ctypes.c_char * (prod(row_major.shape) * row_major.dtype.itemsize)
    return np.frombuffer(memoryview(room.from_address(row_major.address)), row_major.dtype).reshape(row_major.shape)


class CpuBackend:
    def __init__(self) -> None:
        self.device = Device("cpu")
        self._tuning = planner.running_family()

    @property
    def tuning(self) -> planner.Tuning:
        return self._tuning

    @tuning.setter
    def tuning(self, tuning: planner.Tuning) -> None:
        self._tuning = tuning
        repeats.forget()

    def allocate(self, size: int) -> Memory:
        return memory.empty(size)

    def upload(self, address: int, host_address: int, size: int) -> None:
        ctypes.memmove(address, host_address, size)

    def download(self, host_address: int, address: int, size: int) -> None:
        ctypes.memmove(host_address, address, size)

    def elementwise(self, name: str, dtype: DType, out: Operand, operands: Sequence[Operand | float]) -> None:
        elementwise.apply(name, dtype, out, operands)

    def sum(self, term: str, out: Operand, shape: Shape, operands: Sequence[Operand]) -> None:
        (rescale.rescale if term in rescale.KINDS else reduce.sum)(term, out, shape, operands)

    def batch_norm(
        self,
        out: Operand,
        x: Operand,
        moments: Sequence[Operand],
        affine: Sequence[Operand | None],
        eps: float,
        measures: bool,
    ) -> bool:
        return normalize.forward(out, x, moments, affine, eps, measures)

    def batch_norm_backward(
        self,
        gradients: Sequence[Operand | None],
        cotangent: Operand,
        x: Operand,
        moments: Sequence[Operand],
        weight: Operand | None,
        eps: float,
    ) -> bool:
        return normalize.backward(gradients, cotangent, x, moments, weight, eps)

    def pool(self, mode: PoolMode, out: Operand, x: Operand, marks: Operand | None, spans: Sequence[Span]) -> None:
        pool.pool(mode, out, x, marks, tuple(spans))

    def gather(self, out: Operand, source: Operand, offsets: Operand) -> None:
        indexing.gather(out, source, offsets)

    def scatter(self, target: Operand, values: Operand, offsets: Operand, add: bool) -> None:
        if add and scatter.may_have_long_chain(target, offsets):
            scatter.add_with_long_chains(target, values, offsets)
        else:
            indexing.scatter(target, values, offsets, add)

    def argsort(self, out: Operand, keys: Operand) -> None:
        # A stable order has one answer, so NumPy's will do.
        with runtime.StandardFloatMode():
            _as_numpy(out)[...] = np.argsort(_as_numpy(keys), kind="stable")

    def conv_forward(self, y: Operand, x: Operand, w: Operand, bias: Operand | None, geometry: Geometry) -> None:
        extra = () if bias is None else (bias.address, bias.strides[0])
        self._convolve("forward", geometry, x, w, y, (y.address, x.address, w.address, *extra))

    def conv_input_grad(self, x: Operand, y: Operand, w: Operand, bias: Operand | None, geometry: Geometry) -> None:
        extra = () if bias is None else (bias.address, bias.strides[0])
        self._convolve("input_grad", geometry, x, w, y, (x.address, y.address, w.address, *extra))

    def conv_weight_grad(self, w: Operand, x: Operand, y: Operand, geometry: Geometry) -> None:
        self._convolve("weight_grad", geometry, x, w, y, (w.address, x.address, y.address))

    def conv_run(
        self, which: ConvPass, x: Operand, w: Operand, y: Operand, geometry: Geometry, may_skip: bool = True
    ) -> ConvRun:
        strides, isa, threads = (x.strides, w.strides, y.strides), runtime.get_isa(), runtime.get_num_threads()
        request = which, geometry, strides, x.dtype.itemsize, isa, threads, self._tuning, may_skip
        if (seen := requests.watched.get()) is not None:
            seen.append(requests.Request(*request))
        return _runnable(*request)

    def _convolve(self, which: ConvPass, geometry: Geometry, x: Operand, w: Operand, y: Operand, run: Shape) -> None:
        # A plan that skips padded taps gives up on an Inf or NaN, which the zeros must be multiplied by.
        if not self.conv_run(which, x, w, y, geometry)(*run):
            self.conv_run(which, x, w, y, geometry, False)(*run)

    def dropout(self, out: Operand, x: Operand, mask: Mask) -> None:
        stream = (*mask.draw, mask.first, mask.threshold, mask.scale)
        dropout.dropout(x.dtype.itemsize, x.shape, out.address, out.strides, x.address, x.strides, *stream)

    def draw(self, out: Operand, draw: Draw, normal: bool) -> None:
        dropout.draw(out.dtype.itemsize, out.address, prod(out.shape), normal, *draw)

"""The CPU's three convolution primitives."""

from functools import lru_cache
from typing import Any

from convdrop._backend.cpu import planner, requests
from convdrop._backend.cpu.in_python import in_python
from convdrop._backend.cpu.runner import ConvRun, make_runnable
from convdrop._backend.protocol import ConvPass, Operand
from convdrop._core.geometry import Geometry
from convdrop._native import cache, runtime
from convdrop._native.primitive import Primitive

_tuning = planner.running_family()


def get_tuning() -> planner.Tuning:
    return _tuning


def set_tuning(tuning: planner.Tuning) -> None:
    global _tuning
    if tuning is not _tuning:
        _tuning = tuning
        cache.clear()


@lru_cache(maxsize=1024)
def _runnable(*request: Any) -> ConvRun:
    return make_runnable(requests.Request(*request).plan())


def _convolve(which: ConvPass, geometry: Geometry, x: Operand, w: Operand, y: Operand, *addresses: int) -> None:
    strides, isa, threads = (x.strides, w.strides, y.strides), runtime.get_isa(), runtime.get_num_threads()
    # A plan that skips padded taps gives up on an Inf or NaN, which the zeros must be multiplied by.
    for may_skip in (True, False):
        if _runnable(which, geometry, strides, x.dtype.itemsize, isa, threads, _tuning, may_skip)(*addresses):
            return


def _forward(y: Operand, x: Operand, w: Operand, bias: Operand | None, geometry: Geometry) -> None:
    extra = () if bias is None else (bias.address, bias.strides[0])
    _convolve("forward", geometry, x, w, y, y.address, x.address, w.address, *extra)


def _input_grad(x: Operand, y: Operand, w: Operand, bias: Operand | None, geometry: Geometry) -> None:
    extra = () if bias is None else (bias.address, bias.strides[0])
    _convolve("input_grad", geometry, x, w, y, x.address, y.address, w.address, *extra)


def _weight_grad(w: Operand, x: Operand, y: Operand, geometry: Geometry) -> None:
    _convolve("weight_grad", geometry, x, w, y, w.address, x.address, y.address)


FORWARD = Primitive("conv_forward", in_python(_forward))
INPUT_GRAD = Primitive("conv_input_grad", in_python(_input_grad))
WEIGHT_GRAD = Primitive("conv_weight_grad", in_python(_weight_grad))

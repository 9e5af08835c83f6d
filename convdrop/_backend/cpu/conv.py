"""The CPU's three convolution primitives, and the first two with their weights packed ahead of time.

A `finish` is a chain whose Value(0) is the biased convolution. Its arrays broadcast to the output, and do not
overlap it.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from convdrop._backend.cpu import planner, requests
from convdrop._backend.cpu.finish import can_finish, key_of, layout_of, layouts_of
from convdrop._backend.cpu.runner import make_step
from convdrop._backend.protocol import Chain, ConvPass, Operand
from convdrop._core import layout
from convdrop._core.geometry import Geometry
from convdrop._native import cache, conv_step, runtime
from convdrop._native.primitive import Primitive
from convdrop._native.step import Step

__all__ = [
    "BATCHED_PRODUCT",
    "FORWARD",
    "INPUT_GRAD",
    "WEIGHT_GRAD",
    "Packed",
    "can_finish",
    "get_tuning",
    "packed",
    "set_tuning",
    "strips",
]

# The Python objects that a cached step keeps alive: its key, and what its fallback needs.
_OVERHEAD_BYTES = 2048
_LINK_BYTES = 1024

_tuning = planner.running_family()


def get_tuning() -> planner.Tuning:
    return _tuning


def set_tuning(tuning: planner.Tuning) -> None:
    global _tuning
    if tuning is not _tuning:
        _tuning = tuning
        cache.clear()


def _plan(
    which: ConvPass,
    geometry: Geometry,
    x: Operand,
    w: Operand,
    y: Operand,
    threads: int | None = None,
    *,
    may_skip: bool,
    is_packed: bool = False,
) -> planner.Plan:
    strides = x.strides, w.strides, y.strides
    machine = planner.running_machine(_tuning, threads or runtime.get_num_threads())
    plan = planner.plan_convolution(which, geometry, strides, x.dtype.itemsize, machine, may_skip, is_packed)
    requests.note(which, geometry, plan)
    return plan


def _prepare(
    which: ConvPass,
    geometry: Geometry,
    x: Operand,
    w: Operand,
    y: Operand,
    bias_stride: int | None,
    finish: Chain,
    may_skip: bool = True,
) -> Step:
    """`x`, `w` and `y` are shaped like the forward pass's input, weight and output. `bias_stride` is in elements."""
    finish = finish and layouts_of(finish)
    key: Any = cache.key_of(
        (which, geometry, x.strides, w.strides, y.strides, x.dtype, bias_stride, key_of(finish), may_skip)
    )
    step: Step | None = cache.find(key)
    if step is None:
        layouts = layout_of(x), layout_of(w), layout_of(y)
        step = make_step(
            _plan(which, geometry, *layouts, may_skip=may_skip),
            layouts[{"input_grad": 0, "weight_grad": 1, "forward": 2}[which]],
            bias_stride and bias_stride * x.dtype.itemsize,
            finish,
            lambda chain: _prepare(which, geometry, *layouts, bias_stride, chain, may_skip=False),
        )
        cache.keep(key, step, sys.getsizeof(step) + _OVERHEAD_BYTES + _LINK_BYTES * len(finish))
    return step


def _forward(y: Operand, x: Operand, w: Operand, bias: Operand | None, geometry: Geometry, finish: Chain = ()) -> Step:
    return _prepare("forward", geometry, x, w, y, None if bias is None else bias.strides[0], finish)


def _input_grad(
    x: Operand, y: Operand, w: Operand, bias: Operand | None, geometry: Geometry, finish: Chain = ()
) -> Step:
    return _prepare("input_grad", geometry, x, w, y, None if bias is None else bias.strides[0], finish)


def _weight_grad(w: Operand, x: Operand, y: Operand, geometry: Geometry) -> Step:
    return _prepare("weight_grad", geometry, x, w, y, None, ())


def _batched_product(out: Operand, a: Operand, b: Operand, chunked: bool) -> Step:
    (batch, rows, depth), columns, strides = a.shape, b.shape[2], (out.strides, a.strides, b.strides)
    key: Any = cache.key_of(("batched_product", a.shape, columns, strides, a.dtype, chunked))
    step: Step | None = cache.find(key)
    if step is None:
        machine = planner.running_machine(_tuning, runtime.get_num_threads())
        plan = planner.plan_products((batch, rows, depth, columns), strides, chunked, a.dtype.itemsize, machine)
        positions, channels = (depth, rows) if chunked else (rows, depth)
        grouped = Geometry(positions, batch * channels, batch * columns, batch, (1,), (1,), (1,), (1,), (0,), (1,))
        requests.note("weight_grad" if chunked else "forward", grouped, plan)
        step = make_step(plan, out, None, (), None)
        cache.keep(key, step, sys.getsizeof(step) + _OVERHEAD_BYTES)
    return step


BATCHED_PRODUCT = Primitive("batched_product", _batched_product)
FORWARD = Primitive("conv_forward", _forward)
INPUT_GRAD = Primitive("conv_input_grad", _input_grad)
WEIGHT_GRAD = Primitive("conv_weight_grad", _weight_grad)


class Packed(NamedTuple):
    """A convolution whose weights and bias are packed once."""

    key: Hashable  # for the same weights and bias, equal keys mean equal packed bytes
    size: int
    pack: Callable[[int], None]  # fills `size` bytes from an address that is a multiple of 64
    unpack: Callable[[int, int], None]  # from those bytes' address to that of a weight with the same strides
    description: str
    step: Step  # its operands are the output, the source, the packed bytes, and the arrays of the chain
    finite: bool | None  # whether the weights are, or None if the plan had no need to know


def _is_finite(w: Operand) -> bool:
    """A NaN between the elements of a sliced weight counts too, which only costs its plan some speed."""
    (low, high), itemsize = layout.extent(w.shape, w.strides), w.dtype.itemsize
    return conv_step.all_finite(w.address + low * itemsize, (high - low) * itemsize, itemsize)


def packed(
    primitive: Primitive[...],
    out: Operand,
    source: Operand,
    w: Operand,
    bias: Operand | None,
    geometry: Geometry,
    finish: Chain = (),
    finite: bool | None = None,
    threads: int | None = None,
) -> Packed | None:
    """FORWARD or INPUT_GRAD for fixed values of `w` and `bias`, or None if packing them would gain nothing.

    Only those two need real addresses. `finite` is that of an earlier result for the same `w`, and saves reading it.
    The step is for `threads`, or for as many as are set.
    """
    which: ConvPass = "forward" if primitive is FORWARD else "input_grad"
    x, y = (source, out) if primitive is FORWARD else (out, source)
    plan = _plan(which, geometry, x, w, y, threads, may_skip=finite is not False, is_packed=True)
    if plan.calls[0].packing is not None and plan.calls[0].skips_padding and finite is None:
        finite = _is_finite(w)
        if not finite:
            plan = _plan(which, geometry, x, w, y, threads, may_skip=False, is_packed=True)
    call = plan.calls[0]
    if call.packing is None:
        return None
    runner, problem = call.runner(call), call.problem
    bias_place = (0, 0) if bias is None else (bias.address, bias.strides[0] * bias.dtype.itemsize)
    places = w.address, *bias_place  # numbers, which do not keep the weights alive
    sizes = problem.groups, problem.in_channels, problem.out_channels, *[axis.taps for axis in problem.axes]
    return Packed(
        key=(call.packing, problem.itemsize, problem.vector, sizes, problem.packed_strides()),
        size=runner.packed_bytes,
        pack=lambda address: runner.pack_into(address, *places),
        unpack=runner.unpack_from,
        description=" ".join([plan.strategy, *["x".join(map(str, sizes)) for sizes in call.tiles.values()]]),
        step=make_step(plan, layout_of(out), None, layouts_of(finish), None),
        finite=finite,
    )


def strips(layers: Sequence[Geometry], itemsize: int) -> list[planner.Strip]:
    """How to cut each sample of consecutive forward layers. Empty if they are better run whole."""
    return planner.plan_strips(layers, itemsize, planner.running_machine(_tuning, runtime.get_num_threads()))

"""Chooses a kernel for the forward convolution or the input gradient. A `finish` is as on the CPU."""

from collections.abc import Sequence

from convdrop._backend.cuda.conv import depthwise, depthwise_2d, direct, epilogue, igemm
from convdrop._backend.cuda.conv.micro_kernel import NARROW_OUT_CHANNELS
from convdrop._backend.cuda.conv.panels import WeightPacking
from convdrop._backend.cuda.conv.problem import OperandStrides
from convdrop._backend.cuda.conv.window import GatherWindow
from convdrop._backend.cuda.ops import chain
from convdrop._backend.cuda.plan import DeviceOperand, Plan, Pointer
from convdrop._core.geometry import Geometry


def forward(
    plan: Plan,
    y: DeviceOperand,
    x: DeviceOperand,
    w: DeviceOperand,
    bias: DeviceOperand | None,
    geometry: Geometry,
    finish: Sequence[chain.Link] = (),
) -> None:
    window = GatherWindow(True, geometry, OperandStrides(x.strides, w.strides, y.strides))
    _gather(plan, window, y, x, w, bias, finish)


def input_grad(
    plan: Plan,
    x: DeviceOperand,
    y: DeviceOperand,
    w: DeviceOperand,
    bias: DeviceOperand | None,
    geometry: Geometry,
    finish: Sequence[chain.Link] = (),
) -> None:
    window = GatherWindow(False, geometry, OperandStrides(x.strides, w.strides, y.strides))
    _gather(plan, window, x, y, w, bias, finish)


def _gather(
    plan: Plan,
    window: GatherWindow,
    target: DeviceOperand,
    source: DeviceOperand,
    w: DeviceOperand,
    bias: DeviceOperand | None,
    finish: Sequence[chain.Link],
) -> None:
    dtype, forced = target.dtype, plan.budget.kernel
    epilogue_fields, rest = epilogue.split(target, bias, finish)
    operands = target.address, source.address, w.address, *epilogue_fields
    narrow = window.out_channels <= NARROW_OUT_CHANNELS and forced in (None, "general")
    if window.channels == 1 and (narrow or forced == "depthwise"):
        if forced != "general" and depthwise_2d.fits(window, target, source, w):
            depthwise_2d.add(plan, window, target, source, w, epilogue_fields)
        else:
            plan.add(depthwise.plan(window), dtype, *operands)
    else:
        packing = WeightPacking(window)
        if narrow or forced == "direct" or not igemm.fits(window, packing):
            launch = direct.plan(window, packing)
        else:
            aligned = source.address.starts_a_vector
            launch = igemm.plan(window, packing, dtype.itemsize, aligned, plan.multiprocessors, forced)

        def pack(into: Plan, packed: Pointer) -> None:
            # Packing takes the same `GatherWindow`, but has no target, source or epilogue.
            into.add(packing.plan(launch.module), dtype, packed, 0, 0, w.address, *[0] * len(epilogue_fields))

        plan.add(launch, dtype, plan.packed(w, packing.key, packing.elements * dtype.itemsize, pack), *operands)
    if rest:
        chain.chain(plan, target, rest)

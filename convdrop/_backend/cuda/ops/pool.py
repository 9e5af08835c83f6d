"""Plans gpu/ops/pool.cu."""

from collections.abc import Sequence
from math import prod

from convdrop._backend.cuda.common.strided import loops_in_memory_order, nest
from convdrop._backend.cuda.launch import Launch, over_threads
from convdrop._backend.cuda.plan import DeviceOperand, Plan
from convdrop._backend.protocol import PoolMode
from convdrop._core.layout import Shape, Strides, dense_strides
from convdrop._core.windows import Span

_MODES = ("sum", "max", "unmark")  # in the order of include/pooling.h
# The strides of three more operands, whose offsets are then a target's coordinates.
_COORDINATES = (0, 0, 1, 0, 0), (0, 0, 0, 1, 0), (0, 0, 0, 0, 1)


def _launch(
    mode: PoolMode, targets: Shape, sources: Shape, strides: tuple[Strides, Strides, Strides], spans: tuple[Span, ...]
) -> Launch:
    out, x, marks = strides
    pitches = dense_strides((targets if mode == "unmark" else sources)[2:])
    axes = zip(spans, sources[2:], x[2:], marks[2:], pitches, strict=True)
    of_target = out, (*x[:2], 0, 0, 0), marks if mode == "max" else (*marks[:2], 0, 0, 0), *_COORDINATES
    fields = [field for span, *rest in axes for field in (*span, *rest)]
    loops = nest(loops_in_memory_order(targets, of_target), len(of_target))
    return over_threads("ops/pool", "pool", prod(targets), _MODES.index(mode), *fields, *loops)


def pool(
    plan: Plan, mode: PoolMode, out: DeviceOperand, x: DeviceOperand, marks: DeviceOperand | None, spans: Sequence[Span]
) -> None:
    address, strides = (0, (0,) * 5) if marks is None else (marks.address, marks.strides)
    launch = _launch(mode, out.shape, x.shape, (out.strides, x.strides, strides), tuple(spans))
    plan.add(launch, out.dtype, out.address, x.address, address)

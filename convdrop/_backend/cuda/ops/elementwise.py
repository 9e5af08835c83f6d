"""Plans and launches gpu/ops/elementwise.cu."""

import struct
from collections.abc import Sequence
from functools import lru_cache

from convdrop._backend.cuda import source
from convdrop._backend.cuda.common.sizes import ceil_div
from convdrop._backend.cuda.common.strided import loops_in_memory_order, nest, quad_axis, volume
from convdrop._backend.cuda.launch import Launch, over_threads
from convdrop._backend.cuda.queue import Queue
from convdrop._backend.protocol import Operand
from convdrop._core.dtypes import DType
from convdrop._core.layout import Shape, Strides, broadcast_strides

_NUMBER, _ELEMENTS, _FLAGS = range(3)
_ElementLayout = tuple[Shape, Strides, int]  # with the item size


@lru_cache(maxsize=4096)
def _plan(
    name: str, dtype: DType, out: _ElementLayout, layouts: tuple[_ElementLayout | None, ...]
) -> tuple[Launch, struct.Struct]:
    """An operand that is a number has None for its layout."""
    shape, out_strides, out_bytes = out
    spare = source.constant("kMaxOperands") - len(layouts)
    strides, kinds = [out_strides], []
    for layout in (*layouts, *[None] * spare):
        strides.append((0,) * len(shape) if layout is None else broadcast_strides(layout[0], layout[1], shape))
        kinds.append(_NUMBER if layout is None else _ELEMENTS if layout[2] == dtype.itemsize else _FLAGS)
    inner, *loops = loops_in_memory_order(shape, strides)
    fixed = source.operator_numbers()[name], out_bytes, *kinds, *quad_axis(inner), *nest(loops, len(strides))
    slots = "".join("d" if layout is None and dtype.kind == "f" else "Q" for layout in layouts)
    threads = ceil_div(inner.size, 4) * volume(loops)
    return over_threads("ops/elementwise", "elementwise", threads, *fixed), struct.Struct(f"Q{slots}{8 * spare}x")


def apply(queue: Queue, name: str, dtype: DType, out: Operand, operands: Sequence[Operand | float]) -> None:
    layouts: list[_ElementLayout | None] = []
    values: list[float] = []
    for operand in operands:
        if isinstance(operand, (int, float)):
            layouts.append(None)
            values.append(float(operand) if dtype.kind == "f" else int(operand) % 2**64)
        else:
            layouts.append((operand.shape, operand.strides, operand.dtype.itemsize))
            values.append(operand.address)
    launch, slots = _plan(name, dtype, (out.shape, out.strides, out.dtype.itemsize), tuple(layouts))
    queue.run(launch, dtype, slots.pack(out.address, *values))

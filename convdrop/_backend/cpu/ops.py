"""The CPU's primitives other than convolution. `Backend` says what each computes."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop._backend.cpu import scatter
from convdrop._backend.cpu.in_python import in_python
from convdrop._backend.protocol import Draw, Mask, Operand, PoolMode
from convdrop._core.layout import Shape
from convdrop._core.windows import Span
from convdrop._native import dropout, elementwise, indexing, pool, reduce, rescale, runtime
from convdrop._native.primitive import Primitive


def _sum(term: str, out: Operand, shape: Shape, operands: Sequence[Operand]) -> None:
    (rescale.rescale if term in rescale.KINDS else reduce.sum)(term, out, shape, operands)


def _pool(mode: PoolMode, out: Operand, x: Operand, marks: Operand | None, spans: Sequence[Span]) -> None:
    pool.pool(mode, out, x, marks, tuple(spans))


def _scatter(target: Operand, values: Operand, offsets: Operand, add: bool) -> None:
    if add and scatter.may_have_long_chain(target, offsets):
        scatter.add_with_long_chains(target, values, offsets)
    else:
        indexing.scatter(target, values, offsets, add)


def _as_numpy(row_major: Operand) -> NDArray[Any]:
    memory = ctypes.c_char * (prod(row_major.shape) * row_major.dtype.itemsize)
    return np.frombuffer(memoryview(memory.from_address(row_major.address)), row_major.dtype).reshape(row_major.shape)


def _argsort(out: Operand, keys: Operand) -> None:
    # A stable order has one answer, so NumPy's will do.
    with runtime.StandardFloatMode():
        _as_numpy(out)[...] = np.argsort(_as_numpy(keys), kind="stable")


def _dropout(out: Operand, x: Operand, mask: Mask) -> None:
    stream = (*mask.draw, mask.first, mask.threshold, mask.scale)
    dropout.dropout(x.dtype.itemsize, x.shape, out.address, out.strides, x.address, x.strides, *stream)


def _draw(out: Operand, draw: Draw, normal: bool) -> None:
    dropout.draw(out.dtype.itemsize, out.address, prod(out.shape), normal, *draw)


ELEMENTWISE = Primitive("elementwise", in_python(elementwise.apply))
SUM = Primitive(
    "sum",
    in_python(_sum),
    updates=lambda term, out, shape, operands: operands[2:3] if term in ("rescale_squares", "rescale_cubes") else (),
)
BATCH_NORM = Primitive(
    "batch_norm",
    lambda *arguments: None,
    writes=lambda out, x, moments, affine, eps, measures: (out, moments if measures else ()),
)
BATCH_NORM_BACKWARD = Primitive(
    "batch_norm_backward", lambda *arguments: None, writes=lambda gradients, *rest: gradients
)
POOL = Primitive(
    "pool", in_python(_pool), writes=lambda mode, out, x, marks, spans: (out, marks if mode == "max" else None)
)
GATHER = Primitive("gather", in_python(indexing.gather))
SCATTER = Primitive(
    "scatter", in_python(_scatter), writes=lambda *arguments: (), updates=lambda target, *rest: (target,)
)
ARGSORT = Primitive("argsort", in_python(_argsort))
DROPOUT = Primitive("dropout", in_python(_dropout), random=True)
DRAW = Primitive("draw", in_python(_draw), random=True)

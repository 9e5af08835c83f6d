"""Matrix products. Each element is one chain of fused multiply-adds, whatever the other rows are."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from convdrop._core import layout
from convdrop._core.arguments import number
from convdrop._functions.operands import as_floats
from convdrop._ops import matmul as ops
from convdrop._ops.checks import check_same_kind
from convdrop._ops.views import expand, permute, reshape
from convdrop._program.calls import cached

if TYPE_CHECKING:
    from convdrop._tensor import Tensor


def multiplied(
    call: str, input: Tensor, other: Tensor, rank: int | None = None, row_major: bool = True, saves_copies: bool = True
) -> Tensor:
    """Without `row_major`, the rows of a batch of results are outermost in memory."""
    a, b = as_floats(call, "the left operand", input), as_floats(call, "the right operand", other)
    check_same_kind(call, "the left operand", a, "the right", b)
    if rank and not (a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2]):
        raise ValueError(f"{call}: {a.shape} and {b.shape} must both have {rank} axes, and equal batches. Use matmul.")
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"{call}: {a.shape} and {b.shape} cannot be multiplied. Pass (..., M, K) and (..., K, N).")
    depth, rows, columns = a.shape[-1], a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    if b.ndim <= 2:
        weight = permute(reshape(b, (depth, prod(columns))), (1, 0))
        return reshape(ops.linear(reshape(a, (prod(a.shape[:-1]), depth)), weight, None), a.shape[:-1] + columns)
    batch = layout.broadcast_shapes(call, a.shape[:-2], b.shape[:-2])
    left, right = (
        reshape(expand(each, batch + sides), (prod(batch), *sides))
        for each, sides in ((a, (prod(rows), depth)), (b, (depth, *columns)))
    )
    return reshape(ops.batched(left, right, row_major, saves_copies), batch + rows + columns)


@cached
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`input @ other`, for vectors, matrices, and batches of them that broadcast."""
    return multiplied("matmul", input, other)


@cached
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    return multiplied("mm", input, mat2, 2)


@cached
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equally long batches of matrices."""
    return multiplied("bmm", input, mat2, 3)


def dot(input: Tensor, other: Tensor) -> Tensor:
    """The product of two vectors."""
    a, b = as_floats("dot", "input", input), as_floats("dot", "other", other)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"dot: {a.shape} and {b.shape} must both be vectors. Use matmul.")
    return multiplied("dot", a, b)


@cached
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    a, b = as_floats("mv", "input", input), as_floats("mv", "vec", vec)
    if a.ndim != 2 or b.ndim != 1:
        raise ValueError(f"mv: {a.shape} and {b.shape} must be a matrix and a vector. Use matmul.")
    return multiplied("mv", a, b)


def _addends(call: str, input: Tensor, left_name: str, left: Tensor, right: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """`input`, and the product that it is added to."""
    start, product = as_floats(call, "input", input), multiplied(call, left, right, rank)
    check_same_kind(call, "input", start, left_name, product)
    if layout.broadcast_shapes(call, start.shape, product.shape) != product.shape:
        raise ValueError(f"{call}: input {start.shape} must broadcast to the product's shape, {product.shape}.")
    return start, product


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`. With `beta=0`, a NaN in `input` is left out too."""
    beta, alpha = number("addmm", "beta", beta), number("addmm", "alpha", alpha)
    start, product = _addends("addmm", input, "mat1", mat1, mat2, 2)
    product = product if alpha == 1 else product * alpha
    return product.add(start if beta else start.sign(), alpha=beta)


def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`addmm` for two equally long batches of matrices."""
    beta, alpha = number("baddbmm", "beta", beta), number("baddbmm", "alpha", alpha)
    start, product = _addends("baddbmm", input, "batch1", batch1, batch2, 3)
    return (product * alpha).add((start if beta else start.sign()).expand(product.shape), alpha=beta)

"""Matrix products."""

from convdrop._functions import contractions, products
from convdrop._tensor import Tensor
from convdrop.nn._functional.linear import linear
from convdrop.onnx._operators.checks import require
from convdrop.onnx._operators.table import operator

operator("MatMul", has_products=True, only_floats=True)(lambda a, b: products.matmul(a, b))


@operator("Gemm", has_products=True, only_floats=True)
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    require(a.ndim and b.ndim == 2, "A needs an axis, and B must be a matrix.")
    rows, weight = a.transpose(-2, -1) if transA and a.ndim > 1 else a, b if transB else b.t()
    if alpha == 1 and (c is None or (beta == 1 and c.shape == weight.shape[:1])):
        return linear(rows, weight, c)
    product = linear(rows, weight) * alpha
    return product if c is None or not beta else product.add(c.expand(product.shape), alpha=beta)


@operator("Einsum", has_products=True, only_floats=True)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return contractions.einsum(equation, *operands)

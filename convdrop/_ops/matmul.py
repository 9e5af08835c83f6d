"""Matrix products, as convolutions with one tap: each row is a sample, so it keeps its bits in any batch."""

from convdrop._core.geometry import Geometry
from convdrop._graph.variable import V
from convdrop._ops.arithmetic import mul
from convdrop._ops.conv import conv_forward
from convdrop._ops.views import contiguous, permute, reshape


def linear(rows: V, weight: V, bias: V | None, groups: int = 1) -> V:
    """(M, groups * K) and (groups * N, K) give a row-major (M, groups * N)."""
    (count, width), (out_channels, depth) = rows._array.shape, weight._array.shape
    geometry = Geometry(count, width, out_channels, groups, (1,), (1,), (1,), (1,), (0,), (1,))
    product = conv_forward(reshape(rows, (count, width, 1)), reshape(weight, (out_channels, depth, 1)), bias, geometry)
    return contiguous(reshape(product, (count, out_channels)))


def batched(a: V, b: V) -> V:
    """(B, M, K) and (B, K, N) give (B, M, N), with M outermost in memory. An `a` in that order is not copied."""
    (batch, count, depth), out_channels = a._array.shape, b._array.shape[2]
    if not batch:
        return mul(reshape(a, (0, count, 1)), reshape(b, (0, 1, out_channels)))
    rows = reshape(permute(a, (1, 0, 2)), (count, batch * depth))
    product = linear(rows, reshape(permute(b, (0, 2, 1)), (batch * out_channels, depth)), None, batch)
    return permute(reshape(product, (count, batch, out_channels)), (1, 0, 2))

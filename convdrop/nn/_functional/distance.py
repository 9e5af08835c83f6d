"""Measures of how alike two vectors are."""

from math import prod

import numpy as np

from convdrop._core import layout
from convdrop._core.arguments import axis, real
from convdrop._core.dtypes import int64
from convdrop._functions.operands import as_floats, uploaded
from convdrop._functions.reductions import vector_norm
from convdrop._functions.shapes import cat
from convdrop._ops.checks import check_same_device
from convdrop._program.calls import cached
from convdrop._tensor import Tensor
from convdrop.nn._functional.tensor_like import Same, TensorLike, returned

# What `cdist` holds at a time.
_MOST_DIFFERENCES = 1 << 20


@cached
def cosine_similarity(x1: Same, x2: TensorLike, dim: int = 1, eps: float = 1e-8) -> Same:
    """The dot products along `dim`, of vectors divided by their norms. A norm counts as at least `eps`."""
    call = "cosine_similarity"
    a, b = as_floats(call, "x1", x1), as_floats(call, "x2", x2)
    check_same_device(call, "x1", a, "x2", b)
    shape = layout.broadcast_shapes(call, a.shape, b.shape)
    along, eps = axis(call, dim, len(shape)), real(call, "eps", eps, 0)
    first, second = (x / x.norm(2, along, True).clamp(min=eps) for x in (a.expand(shape), b.expand(shape)))
    return returned((first * second).sum(along), x1, x2)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


def cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """From the differences in every mode, since a matrix product would cancel. A few rows are held at a time."""
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"cdist: {x1.shape} and {x2.shape} do not fit. Pass (..., P, M) and (..., R, M).")
    p, batch = real("cdist", "p", p, 0), layout.broadcast_shapes("cdist", x1.shape[:-2], x2.shape[:-2])
    rows = max(_MOST_DIFFERENCES // max(prod((*batch, *x2.shape[-2:])), 1), 1)
    return cat([vector_norm(part.unsqueeze(-2) - x2.unsqueeze(-3), p, -1) for part in x1.split(rows, -2)], -2)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    if input.ndim != 2:
        raise ValueError(f"pdist: input has shape {input.shape}. Pass (N, M).")
    first, second = (uploaded(each, input, int64) for each in np.triu_indices(len(input), 1))
    return cdist(input, input, p)[first, second]

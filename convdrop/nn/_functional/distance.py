"""Measures of how alike two vectors are."""

from convdrop._core import layout
from convdrop._core.arguments import axis, real
from convdrop._functions.operands import as_floats
from convdrop._ops.operands import check_same_device
from convdrop._program.calls import cached
from convdrop.nn._functional.operands import Same, TensorLike, returned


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

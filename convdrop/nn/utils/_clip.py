"""Gradient clipping."""

from collections.abc import Iterable
from math import inf

from convdrop._core.arguments import items, real
from convdrop._creation import zeros
from convdrop._functions.operands import as_tensor
from convdrop._functions.shapes import stack
from convdrop._graph.mode import no_grad
from convdrop._tensor import Tensor


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scales all the gradients in place, so that their joint norm is at most `max_norm`. Returns the norm it found."""
    call = "clip_grad_norm_"
    limit = real(call, "max_norm", max_norm, 0)
    order = real(call, "norm_type", inf if str(norm_type) == "inf" else norm_type)
    tensors = [
        as_tensor(call, "each parameter", each)
        for each in ([parameters] if isinstance(parameters, Tensor) else items(call, "parameters", parameters))
    ]
    grads = [tensor.grad for tensor in tensors if tensor.grad is not None and tensor.numel()]
    if not grads:
        return zeros(())
    total = stack([grad.norm(order).to(grads[0].device) for grad in grads]).norm(order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"{call}: the norm is {total.item()}. Look for the cause, or pass error_if_nonfinite=False.")
    factor = (limit / (total + 1e-6)).clamp(max=1)
    for grad in grads:
        grad.mul_(factor.to(grad))
    return total

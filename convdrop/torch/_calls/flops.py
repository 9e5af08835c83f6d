"""Shows routed products to FlopCounterMode, by running them again on tensors that have no values."""

from collections.abc import Callable
from typing import Any

import torch

from convdrop.torch import _compat
from convdrop.torch._calls.binding import Arguments, Options

_PRODUCTS = frozenset(
    ["convolution", "linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"]
    + [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
)


def count(name: str, arguments: Arguments, options: Options, result: Any) -> None:
    """Of a call that has just been routed, and of its backward pass when that runs."""
    counters = _compat.flop_counters()
    if not counters or name not in _PRODUCTS:
        return
    function: Callable[..., torch.Tensor] = getattr(_compat.aten, name.strip("_"))
    with _compat.only_dispatch_modes([]):
        values = [
            torch.empty_like(each, device="meta", requires_grad=each.requires_grad) if torch.is_tensor(each) else each
            for each in arguments
        ]
    with _compat.only_dispatch_modes(counters), torch.no_grad():
        function(*values, **options)

    def count_backward(cotangents: object) -> None:
        now = _compat.flop_counters()
        with _compat.only_dispatch_modes([]), torch.enable_grad():
            output = function(*values, **options)
            cotangent = torch.empty_like(output)
        leaves = [each for each in values if torch.is_tensor(each) and each.requires_grad]
        with _compat.only_dispatch_modes(now):
            torch.autograd.grad(output, leaves, cotangent, allow_unused=True)

    if result.grad_fn is not None:
        result.grad_fn.register_prehook(count_backward)

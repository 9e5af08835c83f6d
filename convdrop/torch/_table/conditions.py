"""Decides whether a call is routed. Each function gives the native arguments, or None to leave the call to PyTorch.

The first line of each one's docstring is its condition in the table of docs/pytorch.md.
"""

from typing import Any

import torch

from convdrop._backend import active_trace
from convdrop._core.arguments import is_number
from convdrop.torch import _nearest
from convdrop.torch._audit import Audit
from convdrop.torch._calls.binding import Arguments, Options
from convdrop.torch._calls.half import NARROW
from convdrop.torch._compat import plain_context
from convdrop.torch._crossing import DTYPES

Prepared = tuple[Arguments, Options] | None


def needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def if_operands(*arguments: Any, **options: Any) -> Prepared:
    """If each operand is a tensor or a number.

    For anything else, Python must go on to the other operand's class.
    """
    is_known = all(isinstance(each, torch.Tensor) or is_number(each) for each in arguments)
    return (arguments, options) if is_known else None


def if_vector_norm(input: torch.Tensor, ord: Any = None, dim: Any = None, *rest: Any, **options: Any) -> Prepared:
    """If it has no `ord`, or reduces one axis."""
    axes = input.dim() if dim is None else 1 if isinstance(dim, int) else len(dim)
    return ((input, 2 if ord is None else ord, dim, *rest), options) if ord is None or axes == 1 else None


def if_eps_is_in_range(*arguments: Any, **options: Any) -> Prepared:
    """Unless `eps` is negative."""
    eps = next((each for each in reversed(arguments) if type(each) is float), 0)
    return None if eps < 0 else (arguments, options)


def if_has_channels(input: torch.Tensor, *rest: Any) -> Prepared:
    """Unless `eps` is negative, or the input is an empty vector."""
    return None if input.shape == (0,) else if_eps_is_in_range(input, *rest)


def if_in_floats(*arguments: Any, **options: Any) -> Prepared:
    """Unless its `dtype` is whole."""
    return (arguments, options) if (options.get("dtype") or torch.float32).is_floating_point else None


def if_divisor_is_positive(*arguments: Any) -> Prepared:
    """Unless the divisor is negative."""
    divisor_override = arguments[6] if len(arguments) > 6 else None
    return None if (divisor_override or 0) < 0 else (arguments, {})


def if_to_decimals(input: torch.Tensor, **options: Any) -> Prepared:
    """If it has `decimals`."""
    return ((input,), options) if options else None


def if_added(
    input: torch.Tensor, dim: int, index: torch.Tensor, src: Any = None, *rest: Any, **options: Any
) -> Prepared:
    """Unless it multiplies."""
    multiplies = "prod" in rest or options.get("reduce") == "multiply"
    return None if multiplies else ((input, dim, index if index.numel() else index.long(), src, *rest), options)


def if_interpolated(
    is_cubic: bool, antialias: bool, input: torch.Tensor, size: Any, align: bool, *scales: Any
) -> Prepared:
    """Always."""
    axes = _nearest.axes_of(input, size, *scales)
    if axes is None:
        return None
    return (input, [each.after for each in axes], [each.scale_factor for each in axes], align, is_cubic, antialias), {}


def if_centred(input: torch.Tensor, *sizes: Any) -> Prepared:
    """Always."""
    axes = _nearest.axes_of(input, *sizes)
    return None if axes is None else ((input, None, *_nearest.centred_sources(input, axes)), {})


# These are exact in PyTorch, but choose between 0 and -0 by layout.


def if_no_indices(input: torch.Tensor, *rest: Any) -> Prepared:
    """Unless it returns indices.

    Along one axis, PyTorch takes the first of equal elements in any layout.
    """
    return ((input, *rest), {}) if not rest or isinstance(rest[0], torch.Tensor) else None


def if_tensor_bounds(input: torch.Tensor, *bounds: Any) -> Prepared:
    """If a bound is a tensor."""
    return ((input, *bounds), {}) if any(isinstance(each, torch.Tensor) for each in bounds) else None


# These are exact in PyTorch, but their gradients are sums. They are routed only when such a sum will follow.


def if_differentiated(*arguments: Any, **options: Any) -> Prepared:
    """If the input needs a gradient."""
    return (arguments, options) if needs_gradient(arguments[0]) else None


def if_any_differentiated(*arguments: Any) -> Prepared:
    """If an operand needs a gradient."""
    return (arguments, {}) if any(map(needs_gradient, arguments)) else None


def if_broadcast(*arguments: Any, **options: Any) -> Prepared:
    """If the shapes differ, and an operand needs a gradient."""
    tensors = [each for each in (*arguments, *options.values()) if isinstance(each, torch.Tensor)]
    spread = any(needs_gradient(each) and each.shape != other.shape for each in tensors for other in tensors)
    return (arguments, options) if spread else None


def if_dense_gradient(weight: torch.Tensor, indices: Any, *rest: Any) -> Prepared:
    """If the weight needs a gradient, and not a sparse one."""
    return None if any(rest[2:]) else if_differentiated(weight, indices, *rest[:2])


def if_gathered(input: torch.Tensor, dim: int, index: torch.Tensor, *, sparse_grad: bool = False) -> Prepared:
    """If the input needs a gradient, and not a sparse one."""
    return None if sparse_grad else if_differentiated(input, dim, index if index.numel() else index.long())


def if_broadcast_or_mixed(*arguments: Any, **options: Any) -> Prepared:
    """If the shapes differ and an operand needs a gradient, or half precision meets a number or another dtype."""
    kinds = {getattr(each, "dtype", None) for each in arguments}
    is_mixed = len(kinds) > 1 and not kinds.isdisjoint(NARROW) and if_operands(*arguments)
    return (arguments, options) if is_mixed else if_broadcast(*arguments, **options)


def if_scaled_or_broadcast(*arguments: Any, **options: Any) -> Prepared:
    """If `alpha` is not 1, or where `mul` is."""
    return (arguments, options) if options.get("alpha", 1) != 1 else if_broadcast_or_mixed(*arguments, **options)


def _may_route_for_speed(input: torch.Tensor) -> bool:
    """For a copy that is only quicker here. A trace needs PyTorch's call, which its passes can remove."""
    return input.is_cpu and input.dtype in DTYPES and not active_trace() and plain_context(Audit) is not None


def if_margins_repeat(input: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Prepared:
    """With a gradient, unless the mode is constant; without, if it adds zeros to a row-major input."""
    if mode != "constant":
        return if_differentiated(input, pad, mode, value)
    fits = len(pad) % 2 == 0 and 0 < len(pad) <= 2 * input.dim() and min(pad) >= 0 and not value
    is_quicker = fits and not needs_gradient(input) and _may_route_for_speed(input) and input.is_contiguous()
    return ((input, pad, mode, value), {}) if is_quicker else None


def if_expanded(input: torch.Tensor, *sizes: Any, implicit: bool = False) -> Prepared:
    """If the input grows, and needs a gradient."""
    if not needs_gradient(input):
        return None
    shape = input.detach().expand(*sizes).shape
    return ((input, tuple(shape)), {}) if shape.numel() > input.numel() else None


def if_expanded_as(input: torch.Tensor, other: torch.Tensor) -> Prepared:
    """If the input grows, and needs a gradient."""
    return if_expanded(input, other.shape)


def if_resampled(input: torch.Tensor, *sizes: Any) -> Prepared:
    """If the input needs a gradient, or the factors are whole."""
    axes = _nearest.axes_of(input, *sizes) if needs_gradient(input) or _may_route_for_speed(input) else None
    if axes is None:
        return None
    factors = [axis.whole_factor for axis in axes]
    if all(factors):
        return (input, factors), {}
    return ((input, None, *_nearest.sources(input, axes)), {}) if needs_gradient(input) else None

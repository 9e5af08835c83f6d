"""Decides whether a call is routed. Each function gives the native arguments, or None to leave the call to PyTorch.

The first line of each one's docstring is its condition in the table of docs/pytorch.md.
"""

from typing import Any

import torch

from convdrop._core.arguments import is_number
from convdrop.torch import _nearest
from convdrop.torch._binding import Arguments, Options
from convdrop.torch._crossing import DTYPES

Prepared = tuple[Arguments, Options] | None


def needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def if_true_division(*arguments: Any, rounding_mode: str | None = None, **options: Any) -> Prepared:
    """Unless it has a `rounding_mode`."""
    return None if rounding_mode else (arguments, options)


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


# These are exact in PyTorch, but choose between 0 and -0 by layout. Half precision is left to it, and not refused.


def if_wide(*arguments: Any, **options: Any) -> Prepared:
    """Unless it is in half precision."""
    floats = [each.dtype for each in arguments if isinstance(each, torch.Tensor) and each.is_floating_point()]
    return (arguments, options) if all(dtype in DTYPES for dtype in floats) else None


def if_no_indices(input: torch.Tensor, *rest: Any) -> Prepared:
    """Unless it returns indices, or is in half precision.

    Along one axis, PyTorch takes the first of equal elements in any layout.
    """
    return if_wide(input, *rest) if not rest or isinstance(rest[0], torch.Tensor) else None


def if_tensor_bounds(input: torch.Tensor, *bounds: Any) -> Prepared:
    """If a bound is a tensor, and none is in half precision."""
    return if_wide(input, *bounds) if any(isinstance(each, torch.Tensor) for each in bounds) else None


# These are exact in PyTorch, but their gradients are sums. They are routed only when such a sum will follow.


def if_differentiated(*arguments: Any, **options: Any) -> Prepared:
    """If the input needs a gradient."""
    return (arguments, options) if needs_gradient(arguments[0]) else None


def if_broadcast(*arguments: Any, **options: Any) -> Prepared:
    """If the shapes differ, and an operand needs a gradient."""
    tensors = [each for each in (*arguments, *options.values()) if isinstance(each, torch.Tensor)]
    spread = any(needs_gradient(each) and each.shape != other.shape for each in tensors for other in tensors)
    return (arguments, options) if spread else None


def if_scaled_or_broadcast(*arguments: Any, **options: Any) -> Prepared:
    """If `alpha` is not 1, or the shapes differ and an operand needs a gradient."""
    return (arguments, options) if options.get("alpha", 1) != 1 else if_broadcast(*arguments, **options)


def if_margins_repeat(input: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Prepared:
    """If the mode is not constant, and the input needs a gradient."""
    return None if mode == "constant" else if_differentiated(input, pad, mode, value)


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
    """If the input needs a gradient."""
    axes = _nearest.axes_of(input, *sizes) if needs_gradient(input) else None
    if axes is None:
        return None
    factors = [axis.whole_factor for axis in axes]
    if all(factors):
        return (input, factors), {}
    return if_wide(input, None, *_nearest.sources(input, axes))

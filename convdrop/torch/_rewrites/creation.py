"""New tensors of random integers, or of evenly spaced numbers."""

import math
from typing import Any

import torch

from convdrop._backend import StandardFloatMode
from convdrop._core.arguments import is_number
from convdrop.torch._calls.binding import Options
from convdrop.torch._compat import is_tracing
from convdrop.torch._crossing import PLAIN
from convdrop.torch._rewrites.registry import exact

# PyTorch fills a tensor with random numbers in the order of its memory.


@exact("randint_like")
def _randint_like(input: torch.Tensor, *bounds: Any, **options: Any) -> Any:
    memory_format, requires_grad = options.pop("memory_format", None), options.pop("requires_grad", False)
    if input.layout is not torch.strided or "out" in options:
        return NotImplemented
    drawn = torch.randint_like(input, *bounds, **options, memory_format=torch.contiguous_format)
    if memory_format is not None or not input.is_contiguous():
        like = torch.empty_like(input, dtype=drawn.dtype, device=drawn.device, memory_format=memory_format)
        drawn = like.copy_(drawn)
    return drawn.requires_grad_() if requires_grad else drawn


@exact("random_")
def _random(tensor: torch.Tensor, *bounds: Any, **options: Any) -> Any:
    if tensor.is_contiguous():
        return NotImplemented
    return tensor.copy_(tensor.new_empty(tensor.shape).random_(*bounds, **options))


@exact("linspace")
def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, out: Any = None, **options: Any) -> Any:
    """In float64, with a rounding after each operation. Each half is measured from its own end."""
    start, end = (each.item() if type(each) in PLAIN and not each.dim() else each for each in (start, end))
    dtype, requires_grad = dtype or torch.get_default_dtype(), options.pop("requires_grad", False)
    if out is not None or not (is_number(start) and is_number(end)) or steps < 1 or dtype is torch.bool:
        return NotImplemented
    with StandardFloatMode():
        first, last = (
            float(each if dtype.is_floating_point or dtype.is_complex else int(each)) for each in (start, end)
        )
        step = (last - first) / max(int(steps) - 1, 1)
    index = torch.arange(steps, device="cpu").double()
    values = torch.where(index < max(steps // 2, 1), index * step + first, (index - (steps - 1)) * step + last)
    return torch.empty(int(steps), dtype=dtype, **options).copy_(values).requires_grad_(requires_grad)


@exact("arange")
def _arange(*bounds: Any, dtype: Any = None, out: Any = None, **options: Any) -> Any:
    """Where a bound or the dtype is not whole: `start + index * step` in float64, with a rounding after each."""
    named: Options = {name: options.pop(name) for name in ("start", "end", "step") if name in options}
    positions: tuple[str, ...] = ("end",) if len(bounds) == 1 and "end" not in named else ("start", "end", "step")
    given: dict[str, Any] = {"start": 0, "step": 1, **dict(zip(positions, bounds, strict=False)), **named}
    asked: list[Any] = [given.get(name) for name in ("start", "end", "step")]
    numbers = [each.item() if type(each) in PLAIN else each for each in asked]
    dtype = dtype or (torch.get_default_dtype() if any(isinstance(each, float) for each in numbers) else torch.int64)
    if out is not None or not dtype.is_floating_point or not all(map(is_number, numbers)) or is_tracing():
        return NotImplemented
    (start, end, step), requires_grad = map(float, numbers), options.pop("requires_grad", False)
    with StandardFloatMode():
        count = (end - start) / step if step else -1
    if not 0 <= count < 2**62:
        return NotImplemented
    values = torch.arange(math.ceil(count), device="cpu").double() * step + start
    return torch.empty(len(values), dtype=dtype, **options).copy_(values).requires_grad_(requires_grad)

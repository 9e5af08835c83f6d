"""Half precision and the CPU's autocast. A routed call widens its operands to float32, and rounds its result once."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import torch

from convdrop.torch import _compat
from convdrop.torch._calls.binding import Arguments, Options

NARROW = (torch.float16, torch.bfloat16)
WIDE = (torch.float32, torch.float64)
# What autocast makes of a call's operands: its own narrow dtype, or float32.
Autocast = Literal["lower", "float32"]


def is_narrow(value: object) -> bool:
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    return isinstance(dtype, torch.dtype) and dtype in NARROW


def _floats(values: Arguments) -> list[torch.Tensor]:
    return [each for each in values if isinstance(each, torch.Tensor) and each.is_floating_point()]


def _result_dtype(values: Arguments, follows_first: bool) -> torch.dtype:
    floats, asked = _floats(values), [each for each in values if isinstance(each, torch.dtype)]
    deciding = floats[:1] if follows_first else [each for each in floats if each.dim()] or floats
    return asked[0] if asked else reduce(torch.promote_types, [each.dtype for each in deciding])


def computed(
    compute: Callable[[Arguments, Options], Any],
    arguments: Arguments,
    options: Options,
    autocast: Autocast | None,
    follows_first: bool,
) -> Any:
    """PyTorch converts the operands and the result, since its conversions are exact."""
    values = [*arguments, *options.values()]
    if autocast and torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu") if autocast == "lower" else torch.float32
        castable = {id(each) for each in _floats(values) if each.is_cpu and each.dtype is not torch.float64}
        values = [each.to(dtype) if id(each) in castable else each for each in values]
    dtype = _result_dtype(values, follows_first)
    wide: list[Any] = [
        each if not is_narrow(each) else torch.float32 if isinstance(each, torch.dtype) else each.float()
        for each in values
    ]
    copies = [
        (given, copy, _compat.version_of(copy))
        for given, copy in zip(values, wide, strict=True)
        if given is not copy and isinstance(given, torch.Tensor)
    ]
    with torch.autocast("cpu", enabled=False):
        result = compute(wide[: len(arguments)], dict(zip(options, wide[len(arguments) :], strict=True)))
    # Such as a normalisation's running statistics.
    for given, copy, version in copies:
        if _compat.version_of(copy) != version:
            given.copy_(copy)

    def rounded(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if dtype in NARROW and tensor.is_floating_point() else tensor

    return tuple(map(rounded, result)) if isinstance(result, tuple) else rounded(result)

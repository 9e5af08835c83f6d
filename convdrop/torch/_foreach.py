"""PyTorch's operations on lists of tensors, which optimisers and clipping use, as one call for each tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from convdrop.torch._binding import Arguments, Options
from convdrop.torch._compat import FOREACH_NAMES
from convdrop.torch._rewrites import REWRITES, Rewrite

# Their last positional argument is a keyword of the function on one tensor.
_SCALED = ("addcmul", "addcdiv")


def _on_one(name: str) -> Callable[..., Any] | None:
    stem, in_place = name.removesuffix("_"), name.endswith("_")
    if stem in ("maximum", "minimum"):
        # Unlike the functions on one tensor, these take numbers too.
        name = f"clamp_{'min' if stem == 'maximum' else 'max'}{'_' * in_place}"
    function: Callable[..., Any] | None = getattr(torch.Tensor if in_place else torch, name, None)
    return torch.linalg.vector_norm if name == "norm" else function


def _each(name: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    lengths = {len(each) for each in (*arguments, *options.values()) if isinstance(each, list | tuple)}
    if len(lengths) != 1 or 0 in lengths or not arguments:
        return NotImplemented
    if name.startswith(_SCALED) and len(arguments) == 4:
        scales = arguments[3].tolist() if isinstance(arguments[3], torch.Tensor) else arguments[3]
        arguments, options = arguments[:3], {"value": scales}

    def picked(value: Any, at: int) -> Any:
        return value[at] if isinstance(value, list | tuple) else value

    results = [
        function(*[picked(each, at) for each in arguments], **{key: picked(each, at) for key, each in options.items()})
        for at in range(lengths.pop())
    ]
    return arguments[0] if name.endswith("_") else tuple(results)


def _rewrite(name: str, function: Callable[..., Any], inside: Rewrite, arguments: Arguments, options: Options) -> Any:
    return inside(partial(_each, name, function), arguments, options)


for _name, _stem in FOREACH_NAMES.items():
    if (_function := _on_one(_stem)) is not None:
        REWRITES[_name] = partial(_rewrite, _stem, _function)

"""PyTorch's operations on lists of tensors, which optimisers and clipping use, as one update or a call on each."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from convdrop.torch._calls.binding import Arguments, Options, by_position
from convdrop.torch._compat import FOREACH_NAMES
from convdrop.torch._rewrites.registry import add_routed
from convdrop.torch._rewrites.updates import updated_at_once

# Their last positional argument is a keyword of the function on one tensor.
_SCALED = ("addcmul", "addcdiv")
# The function on one tensor has these keywords too. It has other names for the rest, such as `scalar`.
_SHARED_KEYWORDS = frozenset(["alpha", "value", "ord", "dtype"])
# Those that an update can take: the fewest lists of tensors, the number of operands, and the keyword.
_UPDATES = {
    "add_": (1, 2, "alpha"),
    "mul_": (1, 2, None),
    "div_": (1, 2, None),
    "lerp_": (2, 3, None),
    "addcmul_": (3, 3, "value"),
    "addcdiv_": (3, 3, "value"),
}


def _on_one(name: str) -> Callable[..., Any] | None:
    stem, in_place = name.removesuffix("_"), name.endswith("_")
    if stem in ("maximum", "minimum"):
        # Unlike the functions on one tensor, these take numbers too.
        name = f"clamp_{'min' if stem == 'maximum' else 'max'}{'_' * in_place}"
    function: Callable[..., Any] | None = getattr(torch.Tensor if in_place else torch, name, None)
    return torch.linalg.vector_norm if name == "norm" else function


def _as_number(value: Any) -> float | None:
    """Of a number, or of a list of equal ones."""
    first = value[0] if isinstance(value, list | tuple) else value
    others = value if isinstance(value, list | tuple) else [value]
    return first if all(type(each) in (int, float) and repr(each) == repr(first) for each in others) else None


def _updated(name: str, arguments: Arguments, options: Options) -> bool:
    """If the operands are lists of tensors, and then perhaps a number that all share."""
    fewest, count, keyword = _UPDATES[name]
    lists = list(
        takewhile(lambda each: isinstance(each, list | tuple) and isinstance(each[0], torch.Tensor), arguments)
    )
    numbers = list(map(_as_number, arguments[len(lists) :]))
    named = {key: _as_number(each) for key, each in options.items()}
    fits = len(lists) >= fewest and len(arguments) == count and set(named) <= (set() if numbers else {keyword})
    if not fits or None in (*numbers, *named.values()):
        return False
    rows = list(zip(*lists, strict=True))
    return updated_at_once(lambda target, *others: getattr(target, name)(*others, *numbers, **named), rows)


def _each(name: str, function: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    arguments: Arguments = given
    if options and not _SHARED_KEYWORDS.issuperset(options):
        arguments, options = by_position(f"_foreach_{name}", arguments, options)
    lengths = {len(each) for each in (*arguments, *options.values()) if isinstance(each, list | tuple)}
    if len(lengths) != 1 or 0 in lengths or not arguments:
        return NotImplemented
    if name.startswith(_SCALED) and len(arguments) == 4:
        scales = arguments[3].tolist() if isinstance(arguments[3], torch.Tensor) else arguments[3]
        if isinstance(scales, list) and {len(scales)} != lengths:
            return NotImplemented
        arguments, options = arguments[:3], {"value": scales}
    if name == "norm" and len(arguments) == 3:
        arguments, options = arguments[:2], {"dtype": arguments[2]}
    if name in _UPDATES and _updated(name, arguments, options):
        return arguments[0]

    def picked(value: Any, at: int) -> Any:
        return value[at] if isinstance(value, list | tuple) else value

    results = [
        function(*[picked(each, at) for each in arguments], **{key: picked(each, at) for key, each in options.items()})
        for at in range(lengths.pop())
    ]
    return arguments[0] if name.endswith("_") else tuple(results)


for _name, _stem in FOREACH_NAMES.items():
    if (_function := _on_one(_stem)) is not None:
        add_routed(_name, partial(_each, _stem, _function))

"""Brings the many spellings of a call to one: by position where it can be, and with numbers as Python's own."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from convdrop.torch._compat import Parameter, signatures

Arguments = Sequence[Any]
Options = dict[str, Any]

# ATen's names for what Python's functions call otherwise. Most of the others are NumPy's.
_SPELLINGS = {
    "input": "self",
    "x": "self",
    "a": "self",
    "x1": "self",
    "x2": "other",
    "axis": "dim",
    "keepdims": "keepdim",
}
_PLAIN = frozenset([int, float, bool, str, type(None)])
# What PyTorch takes for a number, and `item` makes one of.
_STAND_INS = torch.Tensor, np.integer
# How many operands these have, and the scales that may come by position among them.
_SCALED = {
    name + suffix: form
    for names, form in [
        (["add", "sub", "subtract"], (2, ["alpha"])),
        (["addcmul", "addcdiv"], (3, ["value"])),
        (["addmm", "baddbmm"], (3, ["beta", "alpha"])),
    ]
    for name in names
    for suffix in ("", "_")
}


class _Binding(NamedTuple):
    """How to arrange the calls that have one number of arguments and one list of keywords."""

    # What follows the positional arguments: the value of a keyword, or else a default.
    appended: list[tuple[str | None, Any]]
    # The keywords that remain, and ATen's names for them.
    keywords: dict[str, str]
    # Which of the values, positional and then remaining, may be a tensor that stands for itself.
    operands: list[bool]


def _names(signature: list[Parameter], count: int, keys: tuple[str, ...]) -> dict[str, str] | None:
    """The key for each parameter that is given by keyword, or None if the call does not fit."""
    known = {each.name for each in signature}
    given = {key if key in known else _SPELLINGS.get(key, key): key for key in keys}
    given = {"input" if name == "self" and name not in known else name: key for name, key in given.items()}
    rest = signature[count:]
    fits = (
        count <= sum(not each.is_keyword_only for each in signature)
        and given.keys() <= {each.name for each in rest}
        and all(each.name in given for each in rest if each.is_required)
    )
    return given if fits else None


@cache
def _binding(name: str, count: int, keys: tuple[str, ...]) -> _Binding | None:
    fitting = [(each, given) for each in signatures(name) if (given := _names(each, count, keys)) is not None]
    if not fitting:
        # Python adds operators, and sizes that are spread over the arguments.
        is_operand = [not signatures(name) or not at for at in range(count)]
        return None if keys else _Binding([], {}, is_operand)
    signature, given = fitting[0]
    positional = [each for each in signature if not each.is_keyword_only]
    end = max([count, *[at + 1 for at, each in enumerate(positional) if each.name in given]])
    keywords = {given[each.name]: each.name for each in signature if each.is_keyword_only and each.name in given}
    operands = [any(at < len(each) and each[at].takes_tensor for each, _ in fitting) for at in range(end)]
    taken = {each.name for other, _ in fitting for each in other if each.takes_tensor}
    appended = [(given.get(each.name), each.default) for each in positional[count:end]]
    return _Binding(appended, keywords, operands + [each in taken for each in keywords.values()])


def as_numbers(value: Any) -> Any:
    """PyTorch has already checked that a tensor here has one element, and needs no gradient."""
    if isinstance(value, _STAND_INS):
        return value.item()
    if isinstance(value, list | tuple) and not _PLAIN.issuperset(map(type, value)):
        return tuple([each.item() if isinstance(each, _STAND_INS) else each for each in value])
    return value


def _scales_as_keywords(name: str, arguments: Arguments, options: Options) -> tuple[Arguments, Options]:
    """From `add(x, y, alpha)`, which is ATen's, and from the old `add(x, alpha, y)` and `addmm(beta, x, a, b)`."""
    count, scales = _SCALED[name]
    if not isinstance(arguments[-1], torch.Tensor):
        return arguments[:count], {**options, **dict(zip(scales, arguments[count:], strict=False))}
    head, tail = list(arguments[: 1 - count]), arguments[1 - count :]
    first = head.pop(0 if isinstance(head[0], torch.Tensor) else 1)
    return [first, *tail], {**options, **dict(zip(scales, head, strict=False))}


def by_position(name: str, arguments: Arguments, options: Options) -> tuple[Arguments, Options]:
    """Unlike `bound`, it leaves each value as it is, so a list may hold tensors of any size."""
    binding = _binding(name, len(arguments), tuple(options))
    if binding is None:
        return arguments, options
    appended = [default if key is None else options[key] for key, default in binding.appended]
    return [*arguments, *appended], {theirs: options[key] for key, theirs in binding.keywords.items()}


def first_by_position(options: Options) -> tuple[Arguments, Options]:
    """For a call with keywords alone, whose first operand may have any of several names."""
    first = [key for key in options if _SPELLINGS.get(key, key) == "self"]
    return [options[key] for key in first], {key: value for key, value in options.items() if key not in first}


def bound(name: str, arguments: Arguments, options: Options) -> tuple[Arguments, Options] | None:
    """`name` is that of ATen's operator. None if the call fits none of its signatures."""
    if name in _SCALED and len(arguments) > _SCALED[name][0]:
        arguments, options = _scales_as_keywords(name, arguments, options)
    binding = _binding(name, len(arguments), tuple(options))
    if binding is None:
        return None
    appended, keywords, operands = binding
    values = list(arguments)
    if options:
        values += [default if key is None else options[key] for key, default in appended]
        values += [options[key] for key in keywords]
    for at, value in enumerate(values):
        if type(value) not in _PLAIN and not (operands[at] and isinstance(value, torch.Tensor)):
            values[at] = as_numbers(value)
    if not keywords:
        return values, {}
    return values[: -len(keywords)], dict(zip(keywords.values(), values[-len(keywords) :], strict=True))

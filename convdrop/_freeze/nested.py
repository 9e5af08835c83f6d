"""Arguments and results, taken apart into their tensors and a structure that can be a key.

An object of any other class is taken apart as `pickle` would, which covers named tuples, dataclasses and the like.
"""

import copyreg
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from types import BuiltinFunctionType, EllipsisType, FunctionType, NoneType
from typing import Any

import numpy as np

# A tensor's index, or a function that rebuilds a value, followed by what that function takes.
Structure = Hashable

_PLAIN = frozenset([NoneType, bool, int, str, bytes, EllipsisType, BuiltinFunctionType])


class Opaque(TypeError):
    """A value that a structure cannot stand for."""


def _same(tensors: Sequence[Any], kind: type, value: Any) -> Any:
    """`kind` keeps 1 and True apart in a key."""
    return value


def _float(tensors: Sequence[Any], digits: str) -> float:
    """Unlike the numbers, the digits of 0 and -0 differ, and those of NaN equal themselves."""
    return float.fromhex(digits)


def _tuple(tensors: Sequence[Any], *items: Structure) -> tuple[Any, ...]:
    return tuple([rebuilt(each, tensors) for each in items])


def _list(tensors: Sequence[Any], *items: Structure) -> list[Any]:
    return [rebuilt(each, tensors) for each in items]


def _dict(tensors: Sequence[Any], *items: Structure) -> dict[Any, Any]:
    values = _list(tensors, *items)
    return dict(zip(values[::2], values[1::2], strict=True))


def _object(tensors: Sequence[Any], make: Callable[..., Any], *parts: Structure) -> Any:
    arguments, state, items, pairs = _list(tensors, *parts)
    value = make(*arguments)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        attributes, slots = state if type(state) is tuple else (state, {})
        if attributes:
            vars(value).update(attributes)
        for name, each in slots.items():
            object.__setattr__(value, name, each)
    for item in items:
        value.append(item)
    for key, item in pairs:
        value[key] = item
    return value


def rebuilt(structure: Any, tensors: Sequence[Any]) -> Any:
    """Every container in it is new."""
    return tensors[structure] if type(structure) is int else structure[0](tensors, *structure[1:])


def flattened(value: object, is_tensor: Callable[[object], bool]) -> tuple[Structure, list[Any]]:
    """A tensor that occurs twice is listed once."""
    places: dict[int, int] = {}
    tensors: list[Any] = []
    try:
        return _structure(value, is_tensor, places, tensors), tensors
    except RecursionError:
        raise Opaque("a value that holds itself") from None


def _structure(
    value: Any, is_tensor: Callable[[object], bool], places: dict[int, int], tensors: list[Any]
) -> Structure:
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return _tuple if kind is tuple else _list, *[_structure(each, is_tensor, places, tensors) for each in value]
    if kind is dict:
        return _dict, *[_structure(each, is_tensor, places, tensors) for pair in value.items() for each in pair]
    if is_tensor(value):
        place = places.setdefault(id(value), len(tensors))
        if place == len(tensors):
            tensors.append(value)
        return place
    if kind is float:
        return _float, value.hex()
    if kind in _PLAIN or isinstance(value, type | Enum | np.dtype):
        return _same, kind, value
    if kind is FunctionType:
        if value.__closure__:
            raise Opaque(f"the closure {value.__qualname__}")
        return _same, kind, value
    try:
        reducer = copyreg.dispatch_table.get(kind)
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        raise Opaque(f"a {kind.__name__}") from None
    if isinstance(reduced, str):
        return _same, kind, value
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    parts = arguments, state, list(items or ()), list(pairs or ())
    return _object, make, *[_structure(each, is_tensor, places, tensors) for each in parts]

"""Points the links in a copy of a model at that copy's own parts.

`deepcopy` shares functions, weak references and the like, and from Python 3.14 on it does so whatever its memo says.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from operator import is_
from types import MethodType
from typing import Any

from convdrop._freeze.attributes import attributes_of, declared_slots, slots_of

# By the id of an original, what stands for it in the copy.
Twins = dict[int, Any]


def relinked(value: Any, twins: Twins) -> Any:
    """Its twin, or a new one of a value that holds links and cannot be changed, or else the value itself."""
    kind: Any = type(value)
    if kind is MethodType and id(value.__func__) in twins:
        return MethodType(twins[id(value.__func__)], value.__self__)
    if kind is frozenset or issubclass(kind, tuple):
        items = [relinked(each, twins) for each in value]
        if not all(map(is_, items, value)):
            return frozenset(items) if kind is frozenset else tuple.__new__(kind, items)
    return twins.get(id(value), value)


def relink(part: Any, twins: Twins) -> None:
    """Changes what the part itself holds, and nothing further in."""

    def replace(entries: dict[Any, Any], put: Callable[[Any, Any], object]) -> None:
        for key, value in list(entries.items()):
            if (twin := relinked(value, twins)) is not value:
                put(key, twin)

    kind = type(part)
    if issubclass(kind, dict):
        replace(part, part.__setitem__)
        if any(id(key) in twins for key in part):
            for key in list(part):
                part[relinked(key, twins)] = part.pop(key)
    elif issubclass(kind, list | deque):
        replace(dict(enumerate(part)), part.__setitem__)
    elif issubclass(kind, set):
        items = relinked(tuple(part), twins)
        part.clear()
        part.update(items)
    elif issubclass(kind, partial):
        part.__setstate__((*relinked((part.func, part.args), twins), part.keywords, vars(part)))
        replace(part.keywords, part.keywords.__setitem__)
    if attributes := attributes_of(part):
        replace(attributes, attributes.__setitem__)
    replace(slots_of(part), lambda name, twin: declared_slots(part)[name].__set__(part, twin))

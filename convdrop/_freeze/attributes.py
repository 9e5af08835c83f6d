"""Reads what an object holds, without running the code of its class."""

from contextlib import suppress
from types import CellType, GetSetDescriptorType, MemberDescriptorType
from typing import Any


def contents_of(cell: CellType) -> list[Any]:
    """One value, or none if the variable is unbound."""
    with suppress(ValueError):
        return [cell.cell_contents]
    return []


def declared_slots(value: object) -> dict[str, MemberDescriptorType]:
    kinds = [kind for kind in reversed(type(value).__mro__) if "__slots__" in vars(kind)]
    return {name: each for kind in kinds for name, each in vars(kind).items() if type(each) is MemberDescriptorType}


def slots_of(value: object) -> dict[str, Any]:
    """The values of the `__slots__` that are set."""
    found = {}
    for name, slot in declared_slots(value).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def attributes_of(value: object) -> dict[str, Any] | None:
    """Its `__dict__` itself, if it has one."""
    has_any = any(
        type(vars(kind).get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType) for kind in type(value).__mro__
    )
    return vars(value) if has_any else None

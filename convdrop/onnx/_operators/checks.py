"""Checks of a rule's operands and attributes. The node that calls the rule adds its own name to each error."""

from collections.abc import Sequence
from math import prod
from typing import Any

from convdrop._backend import HOST
from convdrop._core import layout
from convdrop._core.dtypes import float32

# Above this, `checked_shape` tries the allocation.
_LARGE_BYTES = 64 << 20


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a view or a NumPy array that a rule is about to make, where a file may ask for any size.

    It is refused, and counts against the limit on folding, as a float32 tensor of that shape would.
    """
    size = float32.itemsize * prod([max(each, 1) for each in shape])
    if min(shape, default=0) < 0 or size > layout.MAX_ELEMENTS:
        raise ValueError(f"no tensor can have the shape {tuple(shape)}.")
    if size > _LARGE_BYTES:
        HOST.allocate(size)
    return tuple(shape)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes.")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ValueError(f"axes={list(axes)} names an axis twice.")
    return found


def chosen(name: str, value: Any, options: Any) -> Any:
    """The entry of a dict, or the value itself if it is in a list."""
    if value not in options:
        raise ValueError(f"{name}={value!r} is none of {list(options)}.")
    return options[value] if isinstance(options, dict) else value


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)

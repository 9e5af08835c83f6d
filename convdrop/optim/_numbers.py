"""PyTorch lets a rate, a beta or a step be a tensor. Here they are Python numbers."""

from typing import Any

from convdrop import _state
from convdrop._core import foreign
from convdrop._core.arguments import is_number
from convdrop._host import in_standard_mode


@in_standard_mode
def as_numbers(call: str, name: str, value: Any, like: Any) -> Any:
    """A loaded value with its tensors as numbers, if `like`, which it replaces, is a number or a sequence of them."""
    if isinstance(like, list | tuple) and like and type(value) in (list, tuple):
        return type(value)(as_numbers(call, name, item, like[0]) for item in value)
    if not (is_number(like) and foreign.is_tensor(value)):
        return value
    stored = _state.as_stored(call, name, value)
    # A subclass may start with a number where it later keeps a whole tensor.
    return stored.item() if stored.shape in ((), (1,)) else value

"""The table of rules."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from convdrop._tensor import Tensor
from convdrop.onnx._graph import Conversion, Value

Function = TypeVar("Function", bound=Callable[..., Any])


def as_list(x: Tensor) -> Any:
    return (x if x.ndim == 1 else x.flatten()).tolist()


def as_number(x: Tensor) -> Any:
    if x.numel() != 1:
        raise ValueError(f"an operand of shape {x.shape} must be one number.")
    return x.item()


@dataclass(frozen=True)
class Rule:
    """`function` takes a node's inputs by position, and its attributes by name, with their schema's defaults.

    It may also ask for `opset`, for the count of `outputs`, and for the first `input_type` and `output_type`.
    """

    function: Callable[..., Any]
    # The inputs that it takes as a list, as a number, and as a number if they are constants without axes.
    lists: Sequence[str] = ()
    numbers: Sequence[str] = ()
    literals: Sequence[str] = ()
    # Attributes that have no effect here.
    ignored: Sequence[str] = ()
    # The shapes of its results depend on the values of its tensors.
    reads_all: bool = False
    is_random: bool = False
    has_products: bool = False
    only_floats: bool = False
    only_shapes: bool = False
    # It makes no new value, so no integer can leave its type's range.
    only_moves: bool = False

    @cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)

    def conversion(self, place: int, value: Value | None) -> Conversion:
        name = self.parameters[min(place, len(self.parameters) - 1)]
        constant = None if value is None else value.constant
        if name in self.numbers or (name in self.literals and constant is not None and not constant.shape):
            return as_number
        return as_list if name in self.lists else None

    def draws(self, inputs: Sequence[Value | None]) -> bool:
        """Dropout only does in training."""
        if not self.is_random or "training_mode" not in self.parameters:
            return self.is_random
        mode = dict(zip(self.parameters, inputs, strict=False)).get("training_mode")
        return mode is not None and (mode.constant is None or bool(mode.constant.any()))


RULES: dict[str, Rule] = {}


def operator(name: str, **traits: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES[name] = Rule(function, **traits)
        return function

    return register

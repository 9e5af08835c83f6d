"""What the built-in layers share."""

import inspect
from math import sqrt
from typing import Any

from convdrop._backend import StandardFloatMode
from convdrop._core.layout import Shape
from convdrop._creation import empty
from convdrop._tensor import Tensor
from convdrop.nn._module import Module
from convdrop.nn.parameter import Parameter


class Layer(Module):
    """Keeps each argument of its constructor as an attribute of the same name."""

    def extra_repr(self) -> str:
        """The arguments that differ from their defaults."""
        shown = []
        for name, argument in inspect.signature(type(self)).parameters.items():
            value = vars(self).get(name, argument.default)
            if name == "bias":
                value = self._parameters.get(name) is not None
            if not isinstance(value, Tensor) and value is not argument.empty and value != argument.default:
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)


class Affine(Layer):
    """A layer with a `weight` and perhaps a `bias`, which start as PyTorch's do."""

    weight: Parameter
    bias: Parameter | None

    def _create(self, shape: Shape, outputs: int | None, device: Any, dtype: Any) -> None:
        self.weight = Parameter(empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", None if outputs is None else Parameter(empty(outputs, device=device, dtype=dtype))
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws both uniformly within 1 / sqrt(fan_in) of zero."""
        fan_in = self.weight.numel() // max(len(self.weight), 1)
        with StandardFloatMode():
            bound = 1 / sqrt(fan_in) if fan_in else 0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                parameter.detach().uniform_(-bound, bound)

"""The fully connected layer, and two that only pass their input on."""

from typing import Any

from convdrop._core.arguments import count, flag
from convdrop._functions.shapes import flatten
from convdrop._tensor import Tensor
from convdrop.nn._functional.linear import linear
from convdrop.nn._layers.base import Affine, Layer


class Linear(Affine):
    """`input @ weight.T + bias`."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.in_features = count("Linear", "in_features", in_features)
        self.out_features = count("Linear", "out_features", out_features)
        self._create((out_features, in_features), out_features if flag("Linear", "bias", bias) else None, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Flatten(Layer):
    """Merges the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return flatten(input, self.start_dim, self.end_dim)


class Identity(Layer):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input

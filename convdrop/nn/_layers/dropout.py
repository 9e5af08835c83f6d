"""The dropout layers. They draw from the default generator, and only in training."""

from typing import ClassVar

from convdrop._core.arguments import flag
from convdrop._tensor import Tensor
from convdrop.nn._functional import dropout
from convdrop.nn._layers.base import Layer


class _Dropout(Layer):
    _rank: ClassVar[int]

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = dropout.probability(type(self).__name__, p)
        self.inplace = flag(type(self).__name__, "inplace", inplace)

    def forward(self, input: Tensor) -> Tensor:
        function = (dropout.dropout, dropout.dropout1d, dropout.dropout2d, dropout.dropout3d)[self._rank]
        return function(input, self.p, self.training, self.inplace)


class Dropout(_Dropout):
    """`functional.dropout`."""

    _rank = 0


class Dropout1d(_Dropout):
    """`functional.dropout1d`."""

    _rank = 1


class Dropout2d(_Dropout):
    """`functional.dropout2d`."""

    _rank = 2


class Dropout3d(_Dropout):
    """`functional.dropout3d`."""

    _rank = 3

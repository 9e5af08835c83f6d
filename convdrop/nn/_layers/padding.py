"""The padding layers."""

from typing import ClassVar

from convdrop._core.arguments import integers
from convdrop._tensor import Tensor
from convdrop.nn._functional.conv import PerAxis
from convdrop.nn._functional.padding import pad
from convdrop.nn._layers.base import Layer


class _Pad(Layer):
    _rank: ClassVar[int]
    _mode = "constant"
    value: float | None = None

    def __init__(self, padding: PerAxis) -> None:
        super().__init__()
        call, sides = type(self).__name__, 2 * self._rank
        widths = integers(call, "padding", padding)
        if len(widths) not in (1, sides):
            raise ValueError(f"{call}: padding={padding} has {len(widths)} items. Pass one width, or {sides}.")
        self.padding = widths * (sides // len(widths))

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: PerAxis, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """`functional.pad` of the last axis, with zeros."""

    _rank = 1


class ZeroPad2d(_Pad):
    """`functional.pad` of the last two axes, with zeros."""

    _rank = 2


class ZeroPad3d(_Pad):
    """`functional.pad` of the last three axes, with zeros."""

    _rank = 3


class ConstantPad1d(_ConstantPad):
    """`functional.pad` of the last axis, with `value`."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """`functional.pad` of the last two axes, with `value`."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """`functional.pad` of the last three axes, with `value`."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """`functional.pad` of the last axis, with mode "reflect"."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """`functional.pad` of the last two axes, with mode "reflect"."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """`functional.pad` of the last three axes, with mode "reflect"."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """`functional.pad` of the last axis, with mode "replicate"."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """`functional.pad` of the last two axes, with mode "replicate"."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """`functional.pad` of the last three axes, with mode "replicate"."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """`functional.pad` of the last axis, with mode "circular"."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """`functional.pad` of the last two axes, with mode "circular"."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """`functional.pad` of the last three axes, with mode "circular"."""

    _rank, _mode = 3, "circular"

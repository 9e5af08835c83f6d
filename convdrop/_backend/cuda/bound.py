"""What the builder of a Program tells a GPU of each operand. Importing this file loads no planner."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from convdrop._core.dtypes import DType
from convdrop._core.layout import Shape, Strides


class Bound(NamedTuple):
    """`slot` and `offset` are as in the CPU's Program, and `packings` as in DeviceOperand."""

    slot: int
    offset: int
    shape: Shape
    strides: Strides
    dtype: DType
    packings: dict[Hashable, Any] | None

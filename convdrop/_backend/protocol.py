"""What a device must provide. Callers validate and allocate; a backend computes what docs/numerics.md says."""

from typing import NamedTuple, Protocol

from convdrop._arguments import DType
from convdrop._geometry import Geometry
from convdrop._layout import Shape, Strides


class Device(str):
    """A device's name, such as "cpu", with PyTorch's `type` and `index`."""

    __slots__ = ()

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return int(self.partition(":")[2]) if ":" in self else None


class Memory(Protocol):
    """An allocation, which lasts as long as this object."""

    @property
    def address(self) -> int: ...


class Operand(Protocol):
    """Strided elements on the backend's device. `address` is that of the first, and need not be aligned."""

    address: int
    shape: Shape
    strides: Strides
    dtype: DType


class Draw(NamedTuple):
    """One call's part of the Philox stream."""

    seed: int
    call: int


class Mask(NamedTuple):
    """All that dropout needs to draw the same mask again."""

    draw: Draw
    first: int  # the stream index of the first element
    threshold: int  # words below it are dropped
    scale: float


class Backend(Protocol):
    """No operand is empty. `out` overlaps no other operand, except that it may be an elementwise input itself."""

    device: Device

    def allocate(self, size: int) -> Memory:
        """`size` uninitialised bytes."""

    def elementwise(self, name: str, out: Operand, a: Operand, b: Operand) -> None:
        """An operator of include/elementwise.h, or "copy", which also converts. All shapes are equal."""

    def sum(self, out: Operand, x: Operand, axes: Shape) -> None:
        """`out` has size 1 on `axes`, which ascend."""

    def conv_forward(self, y: Operand, x: Operand, w: Operand, bias: Operand | None, geometry: Geometry) -> None: ...

    def conv_input_grad(self, x: Operand, y: Operand, w: Operand, bias: Operand | None, geometry: Geometry) -> None: ...

    def conv_weight_grad(self, w: Operand, x: Operand, y: Operand, geometry: Geometry) -> None: ...

    def dropout(self, out: Operand, x: Operand, mask: Mask) -> None: ...

    def draw(self, out: Operand, draw: Draw, normal: bool) -> None:
        """Fills a row-major `out` with `randn` or `rand`."""

"""Primitives over buffer slots. A trace makes a graph, passes rewrite it, and a Program is built from it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from convdrop._backend import HOST, Primitive
from convdrop._backend.protocol import Backend
from convdrop._core import layout
from convdrop._core.dtypes import DType, uint8
from convdrop._core.layout import Shape, Strides


@dataclass(eq=False, slots=True, weakref_slot=True)
class Slot:
    """Memory: an input, a temporary or a result. A constant has an `address`, which its `owner` keeps valid."""

    size: int
    is_constant: bool = False
    address: int = 0
    owner: object = None
    # What a GPU has packed from a constant.
    packings: dict[Hashable, Any] | None = None


class View(NamedTuple):
    """An operand of a node."""

    slot: Slot
    offset: int  # in bytes
    shape: Shape
    strides: Strides
    dtype: DType

    @property
    def address(self) -> int:
        """Only a constant's is real."""
        return self.slot.address + self.offset

    @property
    def is_constant(self) -> bool:
        return self.slot.is_constant

    @property
    def size(self) -> int:
        return prod(self.shape)

    def byte_range(self) -> tuple[int, int]:
        low, high = layout.extent(self.shape, self.strides)
        return self.offset + low * self.dtype.itemsize, self.offset + high * self.dtype.itemsize


def as_bytes(slot: Slot) -> View:
    return View(slot, 0, (slot.size,), (1,), uint8)


def operands_in(values: Sequence[Any]) -> Iterator[Any]:
    """In the order in which a step takes their addresses."""
    for value in values:
        if type(value) is tuple or type(value) is list:
            yield from operands_in(value)
        elif hasattr(value, "address"):
            yield value


def with_operands(values: Sequence[Any], replaced: Callable[[Any], Any]) -> tuple[Any, ...]:
    return tuple(
        [
            with_operands(value, replaced)
            if type(value) is tuple or type(value) is list
            else (replaced(value) if hasattr(value, "address") else value)
            for value in values
        ]
    )


def reads_and_writes(primitive: Primitive[...], arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    reads = list(operands_in(arguments))
    written = reads[:1] if primitive.writes is None else list(operands_in(primitive.writes(*arguments)))
    for each in written:
        del reads[[other is each for other in reads].index(True)]
    return reads, [*written, *operands_in(primitive.updates(*arguments) if primitive.updates else ())]


class Node:
    """One call of a primitive, with a view for each operand. It never changes."""

    __slots__ = ("arguments", "primitive", "reads", "writes")

    def __init__(self, primitive: Primitive[...], *arguments: Any) -> None:
        self.primitive, self.arguments = primitive, arguments
        self.reads: list[View]
        self.writes: list[View]
        self.reads, self.writes = reads_and_writes(primitive, arguments)

    def with_views(self, replaced: Callable[[View], View]) -> "Node":
        return Node(self.primitive, *with_operands(self.arguments, replaced))


def copy_node(target: View, source: View) -> Node:
    return Node(HOST.elementwise, "copy", target.dtype, target, (source,))


def slots_written(nodes: Sequence[Node]) -> set[Slot]:
    return {view.slot for node in nodes for view in node.writes}


@dataclass(slots=True)
class Graph:
    """The slot of an input starts at its lowest byte. On any `backend`, nodes hold the CPU's primitives."""

    inputs: list[View] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    backend: Backend = HOST

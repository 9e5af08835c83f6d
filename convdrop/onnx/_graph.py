"""A model as nodes that call the native library, and the loop that runs them one by one."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from convdrop._tensor import Tensor
from convdrop.onnx._errors import MISFITS, InvalidArgument

# From an operand to what an operator takes in its place.
Conversion = Callable[[Tensor], Any] | None


@dataclass(eq=False, slots=True)
class Value:
    """A static value follows from constants and shapes alone."""

    elem_type: int  # a TensorProto.DataType
    is_static: bool = False
    constant: Tensor | None = None


@dataclass(eq=False, slots=True)
class Node:
    """`compute` takes `arguments`, in which each of `inputs` has its place. Equal operations share one `compute`."""

    label: str
    compute: Callable[..., Sequence[Tensor]]
    arguments: list[Any]
    inputs: list[Value]
    places: list[tuple[int, Conversion]]
    outputs: list[Value]
    is_static: bool = False
    # No frozen program can hold it: it draws random numbers, or reads values that depend on the feeds.
    is_eager: bool = False
    has_products: bool = False
    # Its results follow from its operands' shapes.
    only_shapes: bool = False
    blocks: Sequence["Block"] = ()

    def __call__(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        arguments = self.arguments.copy()
        try:
            for (place, convert), operand in zip(self.places, operands, strict=True):
                arguments[place] = operand if convert is None else convert(operand)
            return self.compute(*arguments)
        except InvalidArgument:
            raise
        except MISFITS as error:
            raise InvalidArgument(f"run: {self.label} cannot take {_described(arguments)}: {error}") from error


def _described(arguments: Sequence[Any]) -> str:
    return (
        ", ".join(
            f"a tensor of shape {each.shape}" if isinstance(each, Tensor) else repr(each)[:80]
            for each in arguments
            if each is not None
        )
        or "its operands"
    )


def used_by(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def free_values(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Value]:
    """Those that must come from outside."""
    made = {value for node in nodes for value in node.outputs}
    used = dict.fromkeys([*[value for node in nodes for value in node.inputs], *outputs])
    return [value for value in used if value not in made and value.constant is None]


class Block:
    """Nodes in order. It lets go of each value after its last use."""

    def __init__(self, inputs: Sequence[Value], nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
        self.inputs, self.nodes, self.outputs = inputs, nodes, outputs
        last = {value: at for at, node in enumerate(nodes) for value in (*node.inputs, *node.outputs)}
        self._ends: list[list[Value]] = [[] for _ in nodes]
        for value in last.keys() - outputs:
            self._ends[last[value]].append(value)

    def constants(self) -> Iterator[Tensor]:
        for node in self.nodes:
            yield from [each for each in node.arguments if isinstance(each, Tensor)]
            for block in node.blocks:
                yield from block.constants()
        yield from [value.constant for value in self.outputs if value.constant is not None]

    def __call__(self, *feeds: Tensor) -> tuple[Tensor, ...]:
        values = dict(zip(self.inputs, feeds, strict=True))
        # Each layer of an exported model repeats some arithmetic on shapes. Operands are kept, and so are their ids.
        known: dict[Hashable, tuple[Sequence[Tensor], object]] = {}
        for node, ends in zip(self.nodes, self._ends, strict=True):
            operands = [values[value] for value in node.inputs]
            if node.is_static:
                key = node.compute, *([each.shape for each in operands] if node.only_shapes else map(id, operands))
                if key not in known:
                    known[key] = node(operands), None if node.only_shapes else operands
                values.update(zip(node.outputs, known[key][0], strict=True))
            else:
                values.update(zip(node.outputs, node(operands), strict=True))
            for value in ends:
                del values[value]
        return tuple([values[value] if value.constant is None else value.constant for value in self.outputs])

"""What names mean in the graph, function or branch that is being lowered."""

from collections import ChainMap
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from onnx import AttributeProto, NodeProto

from convdrop.onnx._errors import invalid
from convdrop.onnx._graph import Node, Value


class Scope(NamedTuple):
    # None is an optional input that a function's caller has left out.
    values: ChainMap[str, Value | None]
    opset: int
    attributes: Mapping[str, AttributeProto]  # of the call of the function that is being inlined
    # New nodes go here.
    nodes: list[Node]
    # The results of each operation so far, by its operands, so that a repeated one is computed once.
    results: ChainMap[Hashable, list[Value]]
    in_branch: bool = False

    def find(self, name: str, user: str) -> Value | None:
        try:
            return self.values[name] if name else None
        except KeyError:
            raise invalid(f"{user} needs {name!r}, which is no input, weight or result") from None

    def define(self, name: str, value: Value | None) -> None:
        if name in self.values.maps[0]:
            raise invalid(f"{name!r} is defined twice")
        if name:
            self.values[name] = value

    def attributes_of(self, node: NodeProto) -> list[AttributeProto]:
        """One that refers to an attribute of the function takes its value, or is left out if the call has none."""
        found = []
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                found.append(attribute)
            elif attribute.ref_attr_name in self.attributes:
                found.append(AttributeProto())
                found[-1].CopyFrom(self.attributes[attribute.ref_attr_name])
                found[-1].name = str(attribute.name)
        return found

"""The kinds of node that passes tell apart, and names for their arguments."""

from typing import NamedTuple

from convdrop._backend.protocol import Chain
from convdrop._core.dtypes import DType
from convdrop._core.geometry import Geometry
from convdrop._program.graph import Node, View


class Elementwise(NamedTuple):
    """The arguments of a node of one operator."""

    name: str
    dtype: DType
    out: View
    operands: tuple[View | float, ...]


class Convolution(NamedTuple):
    """The arguments of a node that `is_convolution`."""

    out: View
    source: View
    weight: View
    bias: View | None
    geometry: Geometry
    finish: Chain = ()

    @property
    def has_constant_weights(self) -> bool:
        return self.weight.is_constant and (self.bias is None or self.bias.is_constant)


def is_convolution(node: Node) -> bool:
    return node.primitive.name in ("conv_forward", "conv_input_grad")


def is_operator(node: Node) -> bool:
    return node.primitive.name == "elementwise"


def is_pointwise(node: Node) -> bool:
    """Whether each element of its result comes from the same element of each operand, so that it may overwrite one."""
    return node.primitive.name in ("elementwise", "chain")


def takes_offsets(node: Node) -> bool:
    """Such offsets were computed from a view's strides, and lead out of that view to anywhere in its slot."""
    return node.primitive.name in ("gather", "scatter")


def copied(node: Node) -> View | float | None:
    """What a plain copy or a fill takes its values from."""
    if not is_operator(node):
        return None
    operator = Elementwise(*node.arguments)
    return operator.operands[0] if operator.name == "copy" else None

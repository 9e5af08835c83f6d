"""Cuts a model at the nodes that no frozen program can hold, and freezes the stages in between."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from convdrop._core.dtypes import DType
from convdrop._freeze.repeated import FrozenWhenRepeated
from convdrop._host import share
from convdrop._tensor import Tensor
from convdrop.onnx._graph import Block, Conversion, Node, Value, free_values

# A static value of up to this many elements may be a shape, which a program must know.
_MOST_PLAIN_ELEMENTS = 64


def _plain(x: Tensor) -> Any:
    return (x.dtype, x.shape, x.numpy().tobytes()) if x.numel() <= _MOST_PLAIN_ELEMENTS else x


def _tensor(dtype: DType, shape: tuple[int, ...], data: bytes) -> Tensor:
    return Tensor._of(share("run", "a shape", np.frombuffer(data, dtype).reshape(shape)))


def _stage(nodes: Sequence[Node], needed: set[Value], is_whole: bool) -> Node:
    outputs = [value for node in nodes for value in node.outputs if value in needed]
    block = Block(free_values(nodes, outputs), nodes, outputs)

    def run(*operands: Any) -> tuple[Tensor, ...]:
        return block(*[each if isinstance(each, Tensor) else _tensor(*each) for each in operands])

    frozen = FrozenWhenRepeated(run, list(block.constants()), first_at_once=is_whole)
    places: list[tuple[int, Conversion]] = [
        (at, _plain if value.is_static else None) for at, value in enumerate(block.inputs)
    ]
    return Node("the model", frozen, [None] * len(places), list(block.inputs), places, outputs)


def staged(block: Block) -> Block:
    """Between eager nodes, a stretch without products would gain too little."""
    groups = [(is_eager, list(nodes)) for is_eager, nodes in groupby(block.nodes, lambda node: node.is_eager)]
    needed, backwards = set(block.outputs), list[Node]()
    for is_eager, nodes in reversed(groups):
        if not is_eager and (len(groups) == 1 or any(node.has_products for node in nodes)):
            nodes = [_stage(nodes, needed, len(groups) == 1)]
        backwards += reversed(nodes)
        needed.update([value for node in nodes for value in node.inputs])
    return Block(block.inputs, backwards[::-1], block.outputs)

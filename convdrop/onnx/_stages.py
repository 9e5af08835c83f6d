"""Cuts a model at the nodes that no frozen program can hold, and freezes the stages in between."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from convdrop._core.dtypes import DType
from convdrop._freeze.when_repeated import FrozenWhenRepeated
from convdrop._host import share
from convdrop._tensor import Tensor
from convdrop.onnx._graph import Block, Conversion, Node, Value, free_values

# A static value of up to this many elements may be a shape, which a program must know.
_MOST_PLAIN_ELEMENTS = 64


def _as_plain(x: Tensor) -> tuple[DType, tuple[int, ...], bytes]:
    return x.dtype, x.shape, x.numpy().tobytes()


def _plain_if_small(x: Tensor) -> Any:
    return _as_plain(x) if x.numel() <= _MOST_PLAIN_ELEMENTS else x


def _tensor(dtype: DType, shape: tuple[int, ...], data: bytes) -> Tensor:
    return Tensor._of(share("run", "a shape", np.frombuffer(data, dtype).reshape(shape)))


class _OnGpu(FrozenWhenRepeated):
    """A program has one device. So what stays on the host, which follows from shapes alone, passes as plain values."""

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        results = super().__call__(*arguments, **options)
        return [each if isinstance(each, Tensor) else _tensor(*each).clone() for each in results]


def _stage(nodes: Sequence[Node], needed: set[Value], is_whole: bool, device: str) -> Node:
    outputs = [value for node in nodes for value in node.outputs if value in needed]
    block, on_host = Block(free_values(nodes, outputs), nodes, outputs), device == "cpu"

    def run(*operands: Any) -> Sequence[Any]:
        results = block(*[each if isinstance(each, Tensor) else _tensor(*each) for each in operands])
        return results if on_host else [each if each.is_cuda else _as_plain(each) for each in results]

    frozen = (FrozenWhenRepeated if on_host else _OnGpu)(run, list(block.constants()), first_at_once=is_whole)
    static: Conversion = _plain_if_small if on_host else _as_plain
    variable: Conversion = None if on_host else lambda x: x.to(device)
    places = [(at, static if value.is_static else variable) for at, value in enumerate(block.inputs)]
    return Node("the model", frozen, [None] * len(places), list(block.inputs), places, outputs)


def staged(block: Block, device: str) -> Block:
    """Between eager nodes, only a stretch with a convolution or a matrix product gains enough to be frozen."""
    groups = [(is_eager, list(nodes)) for is_eager, nodes in groupby(block.nodes, lambda node: node.is_eager)]
    needed, backwards = set(block.outputs), list[Node]()
    for is_eager, nodes in reversed(groups):
        if not is_eager and (len(groups) == 1 or any(node.has_products for node in nodes)):
            nodes = [_stage(nodes, needed, len(groups) == 1, device)]
        backwards += reversed(nodes)
        needed.update([value for node in nodes for value in node.inputs])
    return Block(block.inputs, backwards[::-1], block.outputs)

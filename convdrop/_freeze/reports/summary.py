"""What the reports say of a step. It takes far less memory than the step's node."""

import sys
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from convdrop._backend import fusing
from convdrop._core.dtypes import DType
from convdrop._core.geometry import Geometry
from convdrop._core.layout import axis_order
from convdrop._program.graph import Node, View


class Summary(NamedTuple):
    name: str
    description: str
    result: str
    kernel: str
    flops: int
    traffic: int  # in bytes
    dtype: DType | None


def _found(kind: type, values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, tuple | list) and not isinstance(value, View | fusing.Packed):
            yield from _found(kind, value)


def shape_text(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes)) or "()"


def _convolution(geometry: Geometry) -> str:
    words = [f"{shape_text(geometry.kernel)} {geometry.in_channels}>{geometry.out_channels}"]
    words += [
        f"{name} {shape_text(sizes)}"
        for name, sizes in (("stride", geometry.stride), ("dilation", geometry.dilation))
        if max(sizes) > 1
    ]
    return " ".join([*words, f"groups {geometry.groups}"] if geometry.groups > 1 else words)


def _describe(node: Node) -> str:
    details = [*map(_convolution, _found(Geometry, node.arguments)), *_found(str, node.arguments)]
    return f"{node.primitive.name} {', '.join(details)}".strip()


def _result(node: Node) -> str:
    if not node.writes:
        return ""
    _, _, shape, strides, _ = node.writes[0]
    order = [axis for axis in axis_order(shape, strides) if shape[axis] > 1]
    return shape_text(shape) + ("" if order == sorted(order) else " channels last" if order[-1] == 1 else " permuted")


def _flops(node: Node) -> int:
    return sum(
        [2 * each.batch * prod(each.output_size) * prod(each.weight_shape) for each in _found(Geometry, node.arguments)]
    )


def _bytes(node: Node) -> int:
    """Each element once."""
    views = [*set(node.reads), *node.writes]
    return sum([min(view.size * view.dtype.itemsize, view.byte_range()[1] - view.byte_range()[0]) for view in views])


def _kernel(node: Node) -> str:
    return ", ".join([each.description for each in _found(fusing.Packed, node.arguments)])


def summary_of(node: Node) -> Summary:
    description, result, kernel = map(sys.intern, (_describe(node), _result(node), _kernel(node)))
    dtype = node.writes[0].dtype if node.writes else None
    return Summary(node.primitive.name, description, result, kernel, _flops(node), _bytes(node), dtype)

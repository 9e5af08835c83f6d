"""The tables of `explain` and `profile`."""

import time
from collections.abc import Iterator, Sequence
from math import prod
from statistics import median
from typing import Any

from convdrop._backend import fusing
from convdrop._core.geometry import Geometry
from convdrop._core.layout import axis_order
from convdrop._freeze import peaks
from convdrop._freeze.prepared import Prepared
from convdrop._program.graph import Node, View

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 5, 50, 0.5


def _found(kind: type, values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, tuple | list) and not isinstance(value, View | fusing.Packed):
            yield from _found(kind, value)


def _sizes(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes)) or "()"


def _convolution(geometry: Geometry) -> str:
    words = [f"{_sizes(geometry.kernel)} {geometry.in_channels}>{geometry.out_channels}"]
    words += [
        f"{name} {_sizes(sizes)}"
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
    return _sizes(shape) + ("" if order == sorted(order) else " channels last" if order[-1] == 1 else " permuted")


def _flops(node: Node) -> int:
    return sum(
        [2 * each.batch * prod(each.output_size) * prod(each.weight_shape) for each in _found(Geometry, node.arguments)]
    )


def _bytes(node: Node) -> int:
    """Each element once."""
    views = [*set(node.reads), *node.writes]
    return sum([min(view.size * view.dtype.itemsize, view.byte_range()[1] - view.byte_range()[0]) for view in views])


def _table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([f"{text:{side}{width}}" for text, side, width in zip(row, alignments, widths, strict=True)])
        for row in rows
    ]
    return "\n".join(map(str.rstrip, lines))


def _heading(prepared: Prepared) -> str:
    shapes = [_sizes(shape) for shape, _, _ in prepared.inputs]
    inputs = ", ".join(shapes[:4]) + (f" and {len(shapes) - 4} more" if len(shapes) > 4 else "")
    nodes, constants = prepared.graph.nodes, sum([slot.size for slot in prepared.constants])
    return (
        f"{len(nodes)} steps for {inputs or 'no tensors'}: {sum(map(_flops, nodes)) / 1e9:.3g} GFLOP, "
        f"{constants / 1e6:.1f} MB of constants, {prepared.program.scratch_bytes / 1e6:.1f} MB for each running call"
    )


def _kernel(node: Node) -> str:
    return ", ".join([each.description for each in _found(fusing.Packed, node.arguments)])


def explanation(prepared: Prepared) -> str:
    rows = [(str(at), _describe(node), _result(node), _kernel(node)) for at, node in enumerate(prepared.graph.nodes)]
    lines = [_heading(prepared), _table([("", "step", "result", "kernel"), *rows], "><<<")]
    if prepared.inexact:
        lines += ["These run in PyTorch, and may change bits:", *[f"  {each}" for each in prepared.inexact]]
    return "\n".join(lines)


def _limit(node: Node) -> tuple[float, str]:
    """The nanoseconds that the step would take at the peak that binds it, and that peak's name."""
    flops, size = _flops(node), _bytes(node)
    computing = flops / peaks.flops(node.writes[0].dtype) if flops else 0
    return max((computing, "FMA"), (size / peaks.bandwidth(size) if size else 0, "copy"))


def profile(prepared: Prepared, tensors: Sequence[Any], addresses: Sequence[int]) -> str:
    _held, operands = prepared.operands(tensors, addresses)
    runs: list[list[int]] = []
    end = time.perf_counter() + _SECONDS
    while len(runs) < _LEAST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < end):
        runs.append(prepared.program.timed(*operands))
    times = [max(median(each), 1) for each in zip(*runs, strict=True)]
    total, nodes = sum(times), prepared.graph.nodes
    rows = [("", "step", "result", "µs", "of all", "GFLOP/s", "GB/s", "of peak", "", "kernel")]
    kinds: dict[str, float] = {}
    for at, (node, taken) in enumerate(zip(nodes, times, strict=True)):
        least, peak = _limit(node)
        rates = f"{_flops(node) / taken:.1f}" if _flops(node) else "", f"{_bytes(node) / taken:.1f}"
        shares = f"{taken / 1e3:.1f}", f"{taken / total:.1%}", *rates, f"{least / taken:.0%}"
        rows.append((str(at), _describe(node), _result(node), *shares, peak, _kernel(node)))
        kinds[node.primitive.name] = kinds.get(node.primitive.name, 0) + taken
    parts = [f"{name} {taken / 1e6:.2f}" for name, taken in sorted(kinds.items(), key=lambda pair: -pair[1])]
    products = {node.writes[0].dtype for node in nodes if _flops(node)}
    ceilings = [f"The FMA peak in {dtype} is {peaks.flops(dtype):.0f} GFLOP/s." for dtype in products]
    return "\n".join(
        [_heading(prepared), _table(rows, "><<>>>>><<"), f"{total / 1e6:.2f} ms: {', '.join(parts)}.", *ceilings]
    )

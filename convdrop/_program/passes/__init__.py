"""Rewrites of a graph. Each keeps every operation, its order and its rounding, and so every bit."""

from collections.abc import Callable

from convdrop._backend import HOST
from convdrop._program.constants import Constants
from convdrop._program.graph import Graph, Slot
from convdrop._program.passes import copies, folding, fusion, layouts, memory, padding, strips
from convdrop._program.passes.editor import Editor

_IN_ORDER: dict[str, Callable[[Editor], None]] = {
    "drop unused": memory.drop_unused,
    "expand batch norm": folding.expand_batch_norm,
    "separate values": memory.separate_values,
    "fold constants": folding.fold_constants,
    "fold padding": padding.fold_padding,
    "choose layouts": layouts.choose_layouts,
    "read through copies": copies.read_through,
    "fuse": fusion.fuse,
    "write through copies": copies.write_through,
    "work in place": memory.work_in_place,
    "run in strips": strips.run_in_strips,
    "pack weights": folding.pack_weights,
}
PASSES = tuple(_IN_ORDER)
# A GPU packs its weights as the Program is built.
_OF_THE_CPU = frozenset({"run in strips", "pack weights"})
# These only pay over a whole model, so a cached call goes without them.
BETWEEN_LAYERS = frozenset(["expand batch norm", "fold padding", "choose layouts", "run in strips", "pack weights"])


def optimize(
    graph: Graph,
    constants: Constants,
    without: frozenset[str] = frozenset(),
    on_packed: Callable[[Slot], None] | None = None,
) -> Graph:
    editor = Editor(graph, constants, on_packed)
    for name, rewrite in _IN_ORDER.items():
        if name not in without and (graph.backend is HOST or name not in _OF_THE_CPU):
            rewrite(editor)
    return editor.graph()

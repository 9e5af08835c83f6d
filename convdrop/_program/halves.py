"""One graph of a forward and a backward pass, as two that share an arena. What the first saves stays in that."""

from collections.abc import Sequence
from typing import NamedTuple

from convdrop._backend import Primitive
from convdrop._program import arena
from convdrop._program.graph import Graph, Node, Slot, View, as_bytes, slots_written


def _never_run(views: Sequence[View]) -> None:
    return None


# The caller may change the inputs and the results here, so no pass moves a use of one across it.
_PAUSE = Primitive("pause", _never_run, writes=lambda views: (), updates=lambda views: views)


class Halves(NamedTuple):
    """The last input of each is the arena. The others of `backward` are those at `reads`, and then the cotangents."""

    forward: Graph
    backward: Graph
    reads: list[int]


def pause(graph: Graph) -> None:
    """Ends the forward pass. Later inputs are cotangents, and later outputs are gradients."""
    graph.nodes.append(Node(_PAUSE, (*graph.inputs, *graph.outputs)))


def _slots(nodes: Sequence[Node]) -> set[Slot]:
    return {view.slot for node in nodes for view in (*node.reads, *node.writes)}


def split(graph: Graph, input_count: int, output_count: int) -> Halves | None:
    """The counts are those at the pause. None if either pass would touch what only the other has."""
    middle = [node.primitive for node in graph.nodes].index(_PAUSE)
    given = {view.slot for view in (*graph.inputs, *graph.outputs)}
    offsets, size = arena.place(arena.lifetimes(graph.nodes, given))
    block = as_bytes(Slot(max(size, 1)))

    def placed(view: View) -> View:
        if view.slot not in offsets:
            return view
        return view._replace(slot=block.slot, offset=offsets[view.slot] + view.offset)

    first, second = (
        [node.with_views(placed) for node in part] for part in (graph.nodes[:middle], graph.nodes[middle + 1 :])
    )
    inputs, cotangents = graph.inputs[:input_count], graph.inputs[input_count:]
    outputs, gradients = graph.outputs[:output_count], graph.outputs[output_count:]
    early, late = _slots(first), _slots(second)
    for slots, views in ((early, [*cotangents, *gradients]), (late, outputs), (slots_written(second), graph.inputs)):
        if any(view.slot in slots for view in views):
            return None
    reads = [at for at, view in enumerate(inputs) if view.slot in late]
    backward = Graph([*[inputs[at] for at in reads], *cotangents, block], second, gradients)
    return Halves(Graph([*inputs, block], first, outputs), backward, reads)

"""A graph as it is being rewritten, with an index of the nodes that use each slot."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from convdrop._backend import fusing
from convdrop._program.constants import Constants
from convdrop._program.graph import Graph, Node, Slot, View
from convdrop._program.passes.nodes import takes_offsets
from convdrop._program.passes.views import Relocation, covers, steps


class Editor:
    """A node is known by its position. One that is removed leaves a gap, so that the others keep theirs."""

    def __init__(self, graph: Graph, constants: Constants, on_packed: Callable[[Slot], None] | None = None) -> None:
        self.inputs, self.outputs, self.constants = graph.inputs, list(graph.outputs), constants
        self.backend = graph.backend
        self.input_slots = {view.slot for view in graph.inputs}
        # Is given a packed weight, as soon as no node reads the plain one any more.
        self.on_packed = on_packed
        self.start_over(graph.nodes)

    def start_over(self, nodes: Sequence[Node]) -> None:
        self._nodes: list[Node | None] = [None] * len(nodes)
        self.readers: dict[Slot, set[int]] = defaultdict(set)
        self.writers: dict[Slot, set[int]] = defaultdict(set)
        self.output_slots = {view.slot for view in self.outputs}
        for at, node in enumerate(nodes):
            self[at] = node

    def graph(self) -> Graph:
        return Graph(self.inputs, [node for _, node in self], self.outputs, self.backend)

    def __iter__(self) -> Iterator[tuple[int, Node]]:
        """Each node as it is when its turn comes."""
        return ((at, node) for at, node in enumerate(self._nodes) if node is not None)

    def __getitem__(self, at: int) -> Node:
        node = self._nodes[at]
        assert node is not None
        return node

    def __setitem__(self, at: int, node: Node | None) -> None:
        if before := self._nodes[at]:
            for index, views in ((self.readers, before.reads), (self.writers, before.writes)):
                for view in views:
                    index[view.slot].discard(at)
        self._nodes[at] = node
        if node:
            for index, views in ((self.readers, node.reads), (self.writers, node.writes)):
                for view in views:
                    index[view.slot].add(at)

    def users(self, slot: Slot) -> set[int]:
        return self.readers[slot] | self.writers[slot]

    def is_temporary(self, slot: Slot) -> bool:
        return not slot.is_constant and slot not in self.input_slots and slot not in self.output_slots

    def is_value(self, view: View) -> bool:
        """Whether a view that some node writes is a whole temporary, which no other node writes."""
        return self.is_temporary(view.slot) and len(self.writers[view.slot]) == 1 and covers(view)

    def is_written_between(self, slot: Slot, after: int, until: int) -> bool:
        return any(after < at <= until for at in self.writers[slot])

    def replace_slot(self, old: Slot, new: Slot) -> None:
        for at in self.users(old):
            self[at] = self[at].with_views(lambda view: view._replace(slot=new) if view.slot is old else view)

    def relocated(self, at: int, slot: Slot, relocation: Relocation) -> Node | None:
        """The node on a slot's new place, or None if its primitive could not take the views that it would have."""
        node, moved = self[at], {}
        for view in (*node.writes, *node.reads):
            if view.slot is slot:
                new = relocation(view)
                is_written = view in node.writes
                if new is None or takes_offsets(node):
                    return None
                if steps(new) != steps(view) and not fusing.takes_any_strides(node.primitive, is_written):
                    return None
                moved[view] = new
        return node.with_views(lambda view: moved.get(view, view))

    def relocate(self, slot: Slot, relocation: Relocation, leaving: int) -> None:
        """Removes the node at `leaving` and moves the slot for all its other users, if they all allow that."""
        moved = {at: self.relocated(at, slot, relocation) for at in self.users(slot) - {leaving}}
        if None not in moved.values():
            self[leaving] = None
            for at, node in moved.items():
                self[at] = node

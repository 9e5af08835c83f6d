"""Joins elementwise operators into chains, which finish a convolution or run in one pass."""

from typing import Any

from convdrop._backend import fusing
from convdrop._backend.protocol import MOST_CHAIN_OPERANDS, MOST_LINKS, Link, Value
from convdrop._program.graph import Node, Slot, View, operands_in
from convdrop._program.passes.editor import Editor
from convdrop._program.passes.nodes import (
    Convolution,
    Elementwise,
    is_convolution,
    is_operator,
)
from convdrop._program.passes.views import Relocation, broadcast, covers, same_elements


def _is_link(node: Node) -> bool:
    if not is_operator(node):
        return False
    name, dtype, _, _ = Elementwise(*node.arguments)
    if name.startswith(("copy", "to_")):
        return False
    return dtype.kind == "f" and all(view.dtype is dtype for view in (*node.writes, *node.reads))


class _Group:
    """A root and the operators that follow from it. Their views are brought to the shape of the root's result."""

    def __init__(self, editor: Editor, at: int) -> None:
        self.editor, self.root = editor, editor[at]
        self.members, self.results = [at], [self.root.writes[0]]
        self.links: list[Link] = []
        if not is_convolution(self.root):
            name, _, _, operands = Elementwise(*self.root.arguments)
            self.links.append((name, operands))
        # By its slot, each result so far: what stands for it in the chain, and the view that wrote it.
        self.values: dict[Slot, tuple[Value, View]] = {}

    def grow(self) -> bool:
        """Adds the next reader of any of its results, if that can be a link."""
        editor, result = self.editor, self.results[-1]
        if len(self.links) == MOST_LINKS or not editor.is_value(result):
            return False
        self.values[result.slot] = Value(len(self.links)), result
        readers = {at for slot in self.values for at in editor.readers[slot] if at > self.members[-1]}
        return bool(readers) and _is_link(editor[min(readers)]) and self._add(min(readers))

    def _add(self, at: int) -> bool:
        name, dtype, out, operands = self.editor[at].arguments
        joint = next(view for view in self.editor[at].reads if view.slot in self.values)
        if dtype is not self.results[0].dtype or joint.size != out.size or not covers(joint):
            return False
        joint, as_written = broadcast(joint, out.shape), self.values[joint.slot][1]

        def in_root_shape(view: View) -> View | None:
            return Relocation(joint, broadcast(view, out.shape))(as_written)

        result, found = in_root_shape(out), list[Any]()
        for operand in operands:
            if isinstance(operand, View):
                operand = in_root_shape(operand)
                if operand is not None and operand.slot in self.values:
                    value, view = self.values[operand.slot]
                    operand = value if same_elements(operand, view) else None
            found.append(operand)
        if result is None or any(operand is None for operand in found):
            return False
        self.members.append(at)
        self.results.append(result)
        self.links.append((name, tuple(found)))
        return True

    def fused(self, count: int) -> Node | None:
        """The first `count` members as one node, in the place of the last of them."""
        editor, members, out = self.editor, self.members[:count], self.results[count - 1]
        links = tuple(self.links[: count - is_convolution(self.root)])
        inner = {view.slot for view in self.results[: count - 1]}
        if not all(editor.readers[slot].issubset(members) for slot in inner):
            return None
        for at in members:
            for view in editor[at].reads:
                if view.slot not in inner and editor.is_written_between(view.slot, at - 1, members[-1]):
                    return None
        if is_convolution(self.root):
            finished = Convolution(*self.root.arguments)._replace(out=out, finish=links)
            return Node(self.root.primitive, *finished) if fusing.can_finish(out, links) else None
        return Node(fusing.CHAIN, out, links) if len(list(operands_in(links))) <= MOST_CHAIN_OPERANDS else None


def fuse(editor: Editor) -> None:
    # Convolutions choose first: a chain that began at a residual's other operand would take their operators.
    for is_root in (is_convolution, _is_link):
        for at, node in editor:
            if is_root(node):
                _fuse_from(editor, at)


def _fuse_from(editor: Editor, at: int) -> None:
    if is_convolution(editor[at]) and Convolution(*editor[at].arguments).finish:
        return
    group = _Group(editor, at)
    while group.grow():
        pass
    for count in range(len(group.members), 1, -1):
        if node := group.fused(count):
            for member in group.members[:count]:
                editor[member] = None
            editor[group.members[count - 1]] = node
            return

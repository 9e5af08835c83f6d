"""Passes over the lives of slots."""

from convdrop._program.graph import Node, Slot, View, with_operands
from convdrop._program.passes.editor import Editor
from convdrop._program.passes.nodes import (
    is_operator,
    is_pointwise,
)
from convdrop._program.passes.views import covers, same_elements


def drop_unused(editor: Editor) -> None:
    for at, node in reversed(list(editor)):
        slots = {view.slot for view in node.writes}
        if slots and all(editor.is_temporary(slot) and max(editor.readers[slot], default=at) <= at for slot in slots):
            editor[at] = None


def separate_values(editor: Editor) -> None:
    """An operator that overwrites a whole slot gets a new one, so that the other passes see each value by itself."""
    latest: dict[Slot, Slot] = {}

    def current(view: View) -> View:
        return view._replace(slot=latest[view.slot]) if view.slot in latest else view

    nodes = []
    for at, node in editor:
        original = node.writes[0] if is_operator(node) else None
        if (
            original
            and at > min(editor.writers[original.slot])
            and original.slot not in editor.input_slots
            and covers(original)
        ):
            name, dtype, _, operands = node.arguments
            operands = with_operands(operands, current)
            latest[original.slot] = Slot(original.slot.size)
            nodes.append(Node(node.primitive, name, dtype, current(original), operands))
        else:
            is_changed = any(view.slot in latest for view in (*node.reads, *node.writes))
            nodes.append(node.with_views(current) if is_changed else node)
    editor.outputs = list(map(current, editor.outputs))
    editor.start_over(nodes)


def work_in_place(editor: Editor) -> None:
    """An operator writes over an operand that nothing needs afterwards, whose lines are then already in the cache."""
    for at, node in editor:
        if not is_pointwise(node) or not editor.is_value(out := node.writes[0]):
            continue
        for slot in dict.fromkeys([view.slot for view in node.reads]):
            here = out._replace(slot=slot)
            if (
                slot.size == out.slot.size
                and editor.is_temporary(slot)
                and max(editor.users(slot)) == at
                and all(same_elements(view, here) for view in node.reads if view.slot is slot)
            ):
                editor.replace_slot(out.slot, slot)
                break

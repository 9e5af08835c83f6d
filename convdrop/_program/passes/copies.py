"""Removes copies, by having their readers read the source, or their source's writers write the target."""

from convdrop._core import layout
from convdrop._program.graph import View
from convdrop._program.passes.editor import Editor
from convdrop._program.passes.nodes import (
    copied,
    is_operator,
    is_pointwise,
    takes_offsets,
)
from convdrop._program.passes.views import Relocation, are_disjoint, broadcast, covers, innermost, same_elements


def read_through(editor: Editor) -> None:
    for at, node in editor:
        source = copied(node)
        if not isinstance(source, View) or not editor.is_value(target := node.writes[0]):
            continue
        source, readers = broadcast(source, target.shape), editor.readers[target.slot]
        # A copy that transposes is worth its cost, unless it feeds one operator, which can transpose as it reads.
        is_as_fast = innermost(source) == innermost(target) or (len(readers) == 1 and is_operator(editor[min(readers)]))
        if is_as_fast and not editor.is_written_between(source.slot, at, max(readers, default=at)):
            editor.relocate(target.slot, Relocation(target, source), at)


def write_through(editor: Editor) -> None:
    """This is what puts the parts of a concatenation in their places."""
    for at, _ in reversed(list(editor)):
        node = editor[at]  # The removal of a later copy may have moved its target.
        source = copied(node)
        if not isinstance(source, View) or not editor.is_temporary(source.slot):
            continue
        target = node.writes[0]
        if source.shape != target.shape or not covers(source) or layout.may_overlap(target.shape, target.strides):
            continue
        is_as_fast = innermost(source) == innermost(target) or editor.readers[source.slot] == {at}
        if is_as_fast and source.slot is not target.slot and _is_free(editor, at, source, target):
            editor.relocate(source.slot, Relocation(source, target), at)


def _is_free(editor: Editor, copy: int, source: View, target: View) -> bool:
    """Whether the target can hold the source's values for as long as those live."""
    users = editor.users(source.slot)
    if max(editor.writers[source.slot], default=copy) >= copy:
        return False
    for at in editor.users(target.slot) - {copy}:
        node = editor[at]
        if min(users) <= at <= max(users):
            views = [view for view in (*node.writes, *(node.reads if at < copy else ())) if view.slot is target.slot]
            if _can_work_in_place(editor, at, source, target):
                continue
            if takes_offsets(node) or not all(are_disjoint(view, target) for view in views):
                return False
            # A backend may assume that a result's bytes do not lie among its operands'.
            if at in users and not is_pointwise(node):
                return False
    return True


def _can_work_in_place(editor: Editor, at: int, source: View, target: View) -> bool:
    """Whether the node alone computes the source, each element from no other of the target's than its own."""
    node = editor[at]
    return (
        is_pointwise(node)
        and editor.writers[source.slot] == {at}
        and node.writes == [source]
        and all(same_elements(view, target) for view in node.reads if view.slot is target.slot)
    )

"""Puts channels innermost in the temporaries of convolutions, and in all that is computed elementwise from or for them.

A slot is only bytes, so its channels are a factor of those: it is seen as (outer, channels, inner), and becomes
(outer, inner, channels).
"""

from collections import deque
from math import prod
from typing import NamedTuple

from convdrop._backend import fusing
from convdrop._core.dtypes import DType
from convdrop._program.graph import Node, Slot, View, copy_node
from convdrop._program.passes.editor import Editor
from convdrop._program.passes.nodes import (
    Convolution,
    is_convolution,
)
from convdrop._program.passes.views import Relocation, broadcast

# With fewer, vectors are better filled along a row.
_FEWEST_CHANNELS = 8


class _Channels(NamedTuple):
    stride: int
    size: int
    dtype: DType


def _channels_of(view: View, axes: list[int]) -> _Channels | None:
    """The factor of a slot that some axes of a view lie in. A slice of it may be all that the view shows."""
    strides = [abs(view.strides[axis]) for axis in axes if view.shape[axis] > 1]
    if not strides or not min(strides):
        return None
    elements = view.slot.size // view.dtype.itemsize
    others = [abs(stride) for axis, stride in enumerate(view.strides) if axis not in axes and view.shape[axis] > 1]
    period = min([stride for stride in others if stride > min(strides)], default=elements)
    if period <= max(strides) or period % min(strides) or elements % period:
        return None
    return _Channels(min(strides), period // min(strides), view.dtype)


def _axes_in(view: View, channels: _Channels) -> list[int]:
    low, high = channels.stride, channels.stride * channels.size
    return [axis for axis, stride in enumerate(view.strides) if view.shape[axis] > 1 and low <= abs(stride) < high]


def _alike(node: Node) -> list[View]:
    """The operands whose axes correspond, and that are fastest in one order."""
    if node.primitive.name.startswith("conv_") or not fusing.takes_any_strides(node.primitive, True):
        return []
    views = [*node.writes, *node.reads]
    if node.primitive.name == "pool":
        return views
    largest = max(views, key=lambda view: (len(view.shape), view.size))
    return [broadcast(view, largest.shape) for view in views]


def _preferences(editor: Editor) -> list[tuple[Slot, _Channels | None]]:
    """Those of the convolutions' results, and then those of their sources."""
    layers = [Convolution(*node.arguments) for _, node in editor if is_convolution(node)]
    views = [layer.out for layer in layers] + [layer.source for layer in layers]
    return [(view.slot, _channels_of(view, [1])) for view in views]


def _choices(editor: Editor) -> dict[Slot, _Channels]:
    """Preferences spread from the convolutions through the nodes that share their slots. The first for a slot wins."""
    chosen: dict[Slot, _Channels] = {}
    preferences = deque(_preferences(editor))
    while preferences:
        slot, channels = preferences.popleft()
        if channels is None or channels.size < _FEWEST_CHANNELS or slot in chosen or not editor.is_temporary(slot):
            continue
        chosen[slot] = channels
        for at in sorted(editor.users(slot)):
            views = _alike(editor[at])
            if mine := next((view for view in views if view.slot is slot), None):
                axes = _axes_in(mine, channels)
                preferences += [(view.slot, _channels_of(view, axes)) for view in views if view.slot not in chosen]
    return chosen


def choose_layouts(editor: Editor) -> None:
    restorations: dict[int, list[Node]] = {}
    for slot, (stride, count, dtype) in _choices(editor).items():
        if stride == 1 or not editor.writers[slot]:
            continue
        shape = slot.size // (dtype.itemsize * count * stride), count, stride
        before = View(slot, 0, shape, (prod(shape[1:]), stride, 1), dtype)
        after = View(Slot(slot.size), 0, shape, (prod(shape[1:]), 1, count), dtype)
        relocation = Relocation(before, after)
        moved = {at: editor.relocated(at, slot, relocation) for at in editor.users(slot)}
        # Nodes that need the old order, such as the one after a `flatten`, get a copy in it.
        staying = [at for at, node in moved.items() if node is None]
        if staying and min(staying) <= max(editor.writers[slot]):
            continue
        for at, node in moved.items():
            if node is not None:
                editor[at] = node
        if staying:
            restorations.setdefault(min(staying), []).append(copy_node(before, after))
    editor.start_over([each for at, node in editor for each in (*restorations.get(at, ()), node)])

"""Passes that do at freezing what would otherwise be done on each call."""

from collections.abc import Hashable, Sequence

from convdrop._backend import HOST, Primitive, Step, Tracing, fusing
from convdrop._program.constants import Packing, new_constant
from convdrop._program.graph import Node, View
from convdrop._program.passes.editor import Editor
from convdrop._program.passes.nodes import (
    Convolution,
    copied,
    is_convolution,
    is_operator,
)
from convdrop._program.passes.views import dense_like


def expand_batch_norm(editor: Editor) -> None:
    """Into the operators that it stands for, so that its scale can be folded and the rest can finish a convolution."""
    nodes: list[Node] = []
    for _, node in editor:
        is_inference = node.primitive.name == "batch_norm" and not node.arguments[-1]
        nodes += _as_operators(*node.arguments[:-1]) if is_inference else [node]
    editor.start_over(nodes)


def _as_operators(out: View, x: View, moments: Sequence[View], affine: Sequence[View | None], eps: float) -> list[Node]:
    (mean, variance), (weight, bias), nodes = moments, affine, []

    def computed(name: str, *operands: View | float) -> View:
        result = dense_like(variance)
        nodes.append(Node(HOST.elementwise, name, x.dtype, result, operands))
        return result

    def by_channel(vector: View) -> View:
        spatial = len(x.shape) - 2
        return vector._replace(shape=vector.shape + (1,) * spatial, strides=vector.strides + (0,) * spatial)

    inverse = computed("rsqrt", computed("add", variance, eps))
    scale = inverse if weight is None else computed("mul", inverse, weight)
    operands = x, by_channel(mean), by_channel(scale), 0 if bias is None else by_channel(bias)
    return [*nodes, Node(HOST.elementwise, "normalize", x.dtype, out, operands)]


def fold_constants(editor: Editor) -> None:
    """A trace has already computed what depends on no input. This takes what the passes have made since."""
    for at, node in editor:
        if not is_operator(node) or copied(node) is not None:
            continue
        out = node.writes[0]
        if editor.is_value(out) and all(view.is_constant for view in node.reads):
            editor.replace_slot(out.slot, new_constant(out.slot.size, editor.backend))
            with Tracing(None):
                editor.backend.elementwise(*editor[at].arguments)
            editor[at] = None


def _prepared(out: View, source: View, weights: View, geometry: object, finish: object, packed: fusing.Packed) -> Step:
    return packed.step


# Its step is already prepared. The other arguments give its operands, and tell `explain` what it computes.
PACKED = Primitive("conv_packed", _prepared)


def pack_weights(editor: Editor, threads: int | None = None) -> None:
    for at, node in editor:
        if not is_convolution(node) or not (layer := Convolution(*node.arguments)).has_constant_weights:
            continue
        out, source, weight, bias, geometry, finish = layer
        packed = fusing.packed(node.primitive, out, source, weight, bias, geometry, finish, threads=threads)
        if packed is None:
            continue
        key: Hashable = editor.constants.key_of(weight), bias, packed.key
        slot = editor.constants.made.get(key)
        if slot is None:
            slot = new_constant(packed.size)
            packed.pack(slot.address)
            editor.constants.made[key] = slot
            if editor.constants.is_adopted(weight.slot):
                editor.constants.packings[slot] = Packing(weight, packed.unpack)
        weights = View(slot, 0, (packed.size // out.dtype.itemsize,), (1,), out.dtype)
        editor[at] = Node(PACKED, out, source, weights, geometry, finish, packed)
        if editor.on_packed and not editor.readers[weight.slot]:
            editor.on_packed(slot)

"""Runs a depthwise layer and its two neighbours over one strip of rows at a time.

The values between them then never leave the cache of the core that computes the strip, and no thread waits for another
between the layers. The rows that neighbouring strips share are computed by both, with the same bits.
"""

from collections.abc import Iterator, Sequence

from convdrop._backend import Primitive, Program, Step, fusing
from convdrop._core.geometry import Geometry
from convdrop._core.layout import Shape
from convdrop._program.build import build
from convdrop._program.graph import Graph, Node, Slot, View, operands_in, with_operands
from convdrop._program.passes.editor import Editor
from convdrop._program.passes.folding import PACKED, pack_weights
from convdrop._program.passes.nodes import Convolution
from convdrop._program.passes.views import broadcast, dense_like, same_elements

_BATCH, _ROWS = 0, 2


def _prepared(out: View, operands: Sequence[View], geometries: object, step: Step) -> Step:
    return step


# Its step is already prepared. The geometries tell `explain` what it computes.
STRIPS = Primitive("conv_strips", _prepared)


def _is_packable(node: Node) -> bool:
    return node.primitive.name == "conv_forward" and Convolution(*node.arguments).has_constant_weights


def _feeds(editor: Editor, at: int, later: int) -> bool:
    """Whether a layer's result is the next one's source, and nothing else."""
    if not (_is_packable(editor[at]) and _is_packable(editor[later])):
        return False
    out, reads = editor[at].writes[0], editor[later].reads
    is_private = editor.is_value(out) and editor.readers[out.slot] == {later}
    return is_private and same_elements(out, reads[0]) and all(view.slot is not out.slot for view in reads[1:])


def _blocks(editor: Editor) -> Iterator[list[int]]:
    """The positions of each depthwise layer and of the neighbours that can join it. No layer is in two blocks."""
    order, free = [at for at, _ in editor], 0
    for index, at in enumerate(order):
        if index < free or not _is_packable(editor[at]):
            continue
        geometry = Convolution(*editor[at].arguments).geometry
        if 1 < geometry.groups == geometry.in_channels:
            first = index - (index > free and _feeds(editor, order[index - 1], at))
            last = index + (index + 1 < len(order) and _feeds(editor, at, order[index + 1]))
            if first < last:
                free = last + 1
                yield order[first:free]


def _graph_of(layers: Sequence[Node], strip: fusing.Strip) -> tuple[Graph, list[tuple[View, int]]]:
    """Also the array that each input is a part of, with the index of that part's first row in `strip.first_rows`."""
    graph, wholes = Graph(), list[tuple[View, int]]()

    def given(whole: View, shape: Shape, level: int) -> View:
        wholes.append((whole, level))
        graph.inputs.append(View(Slot(whole.slot.size), 0, shape, whole.strides, whole.dtype))
        return graph.inputs[-1]

    source = given(Convolution(*layers[0].arguments).source, strip.geometries[0].input_shape, 0)
    for level, (layer, geometry) in enumerate(zip(layers, strip.geometries, strict=True), 1):
        whole, _, weight, bias, _, finish = Convolution(*layer.arguments)
        shape = geometry.output_shape
        out = given(whole, shape, level) if level == len(layers) else dense_like(whole._replace(shape=shape))
        parts = {view: given(broadcast(view, whole.shape), shape, level) for view in operands_in(finish)}
        finishing = with_operands(finish, parts.__getitem__)
        graph.nodes.append(Node(layer.primitive, out, source, weight, bias, geometry, finishing))
        source = out
    return graph, wholes


def _joined(editor: Editor, layers: Sequence[Node]) -> Node | None:
    out = layers[-1].writes[0]
    geometries = [Convolution(*layer.arguments).geometry for layer in layers]
    strips = fusing.strips(geometries, out.dtype.itemsize)
    # One strip would overwrite what the next has yet to read.
    if not strips or any(view.slot is out.slot for layer in layers for view in layer.reads):
        return None
    programs: dict[tuple[Geometry, ...], Program] = {}
    weights: list[View] = []
    for strip in strips:
        if strip.geometries not in programs:
            graph, wholes = _graph_of(layers, strip)
            inner = Editor(graph, editor.constants)
            pack_weights(inner, threads=1)
            if any(node.primitive is not PACKED for _, node in inner):
                return None  # only a packed step is sure not to need the GIL
            weights += [view for _, node in inner for view in node.reads if view.is_constant]
            programs[strip.geometries] = build(inner.graph()).program
    operands = tuple(dict.fromkeys([out, *[whole for whole, _ in wholes], *weights]))
    places = [(operands.index(whole), whole.strides, level) for whole, level in wholes]

    def bindings(sample: int, strip: fusing.Strip) -> list[tuple[int, int]]:
        return [
            (place, (sample * strides[_BATCH] + strip.first_rows[level] * strides[_ROWS]) * out.dtype.itemsize)
            for place, strides, level in places
        ]

    tasks = [(programs[each.geometries], bindings(n, each)) for n in range(out.shape[_BATCH]) for each in strips]
    return Node(STRIPS, out, operands[1:], geometries, fusing.ParallelProgram(tasks))


def run_in_strips(editor: Editor) -> None:
    for block in list(_blocks(editor)):
        if node := _joined(editor, [editor[at] for at in block]):
            for at in block:
                editor[at] = None
            editor[block[-1]] = node

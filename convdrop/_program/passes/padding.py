"""Folds zeros that were put around an image into the padding of its convolutions, and of their gradients."""

from math import copysign

from convdrop._core import layout
from convdrop._core.geometry import Geometry
from convdrop._program.graph import Node, View, copy_node
from convdrop._program.passes.editor import Editor
from convdrop._program.passes.nodes import copied
from convdrop._program.passes.views import are_disjoint, broadcast, covers, dense_like, steps


def fold_padding(editor: Editor) -> None:
    for at, node in editor:
        if node.primitive.name in ("conv_forward", "conv_weight_grad"):
            _fold_into_source(editor, at, node)
        elif node.primitive.name == "conv_input_grad":
            _fold_into_result(editor, at, node)


def _unpadded(geometry: Geometry, image: View, before: list[int]) -> Geometry | None:
    padding = tuple([a + b for a, b in zip(geometry.padding, before, strict=True)])
    geometry = geometry._replace(input_size=image.shape[2:], padding=padding)
    return geometry if _suits_the_kernels(geometry) else None


def _fold_into_source(editor: Editor, at: int, node: Node) -> None:
    out, padded, *others, geometry = node.arguments
    found = _interior(editor, at, padded)
    if found and (geometry := _unpadded(geometry, *found)):
        editor[at] = Node(node.primitive, out, found[0], *others, geometry)
        if not editor.readers[padded.slot]:
            for writer in list(editor.writers[padded.slot]):
                editor[writer] = None


def _fold_into_result(editor: Editor, at: int, node: Node) -> None:
    """The gradient of a padding crops that of the padded image, so the margins need not be computed."""
    padded, *others, geometry = node.arguments
    if not editor.is_value(padded) or len(editor.readers[padded.slot]) != 1:
        return
    (reader,) = editor.readers[padded.slot]
    cropped = copied(editor[reader])
    start = _start_in(padded, cropped) if isinstance(cropped, View) else None
    if isinstance(cropped, View) and start is not None and (geometry := _unpadded(geometry, cropped, start)):
        image = dense_like(cropped)
        editor[at] = Node(node.primitive, image, *others, geometry)
        editor[reader] = copy_node(editor[reader].writes[0], image)


def _start_in(padded: View, interior: View) -> list[int] | None:
    """On each spatial axis, if `interior` is a box of `padded` with all its samples and channels."""
    if (
        interior.dtype is not padded.dtype
        or len(interior.shape) != len(padded.shape)
        or interior.shape[:2] != padded.shape[:2]
        or steps(interior) != steps(interior._replace(strides=padded.strides))
    ):
        return None
    start = layout.coordinates(padded.shape, padded.strides, interior.offset // padded.dtype.itemsize)
    if any(first + size > whole for first, size, whole in zip(start, interior.shape, padded.shape, strict=True)):
        return None
    return start[2:]


def _suits_the_kernels(geometry: Geometry) -> bool:
    """They take no more padding after an axis than before it, but for the odd one of `padding="same"`."""
    for axis, before in enumerate(geometry.padding):
        reach = (geometry.kernel[axis] - 1) * geometry.dilation[axis]
        after = (
            (geometry.output_size[axis] - 1) * geometry.stride[axis] + reach + 1 - before - geometry.input_size[axis]
        )
        if after > before + (before + after <= reach):
            return False
    return True


def _is_positive_zero(source: View | float | None) -> bool:
    return isinstance(source, int | float) and source == 0 and copysign(1, source) > 0


def _interior(editor: Editor, reader: int, padded: View) -> tuple[View, list[int]] | None:
    """The image that was copied into `padded`, and where it starts on each spatial axis, if all else there is +0."""
    writers = sorted(editor.writers[padded.slot])
    if not (editor.is_temporary(padded.slot) and covers(padded) and writers and writers[-1] < reader):
        return None
    sources = {at: copied(editor[at]) for at in writers}
    copies = [at for at, source in sources.items() if not _is_positive_zero(source)]
    image = sources[copies[0]] if len(copies) == 1 else None
    if not isinstance(image, View) or editor.is_written_between(image.slot, copies[0] - 1, reader):
        return None
    interior = editor[copies[0]].writes[0]
    start = _start_in(padded, interior)
    if start is None or not all(are_disjoint(editor[at].writes[0], interior) for at in writers if at > copies[0]):
        return None
    return broadcast(image, interior.shape), start

"""Writes in place, and what they do to the history of every view of the same elements."""

from collections.abc import Sequence

from convdrop._core import layout
from convdrop._core.arguments import representable
from convdrop._graph.locks import GRAPH_LOCK
from convdrop._graph.mode import state
from convdrop._graph.record import record, view_node, zero_gradient
from convdrop._graph.variable import Node, V, Variable
from convdrop._ops.arithmetic import constant
from convdrop._ops.checks import check_same_device
from convdrop._ops.operator import Operator
from convdrop._ops.regions import Region, TakeRule, record_write
from convdrop._ops.views import cast, clone, sum_to


def check_writable(call: str, target: Variable, source: Variable | None = None) -> bool:
    """Raises unless `target` may be overwritten. Returns whether the write has to be recorded."""
    array, base = target._array, target if target._base is None else target._base
    if not array.storage.writable:
        raise ValueError(f"{call}: the tensor's memory is read-only. Work on a copy, or do not work in place.")
    if source is not None and source is not target:
        check_same_device(call, "the tensor", target, "the other operand", source)
        if layout.broadcast_shapes(call, array.shape, source._array.shape) != array.shape:
            raise ValueError(
                f"{call}: {source._array.shape} does not broadcast to {array.shape}. Do not work in place."
            )
    recorded = (
        state.recording
        and array.dtype.kind == "f"
        and (target._requires_grad or base._requires_grad or (source is not None and source._requires_grad))
    )
    for written in (array, base._array) if recorded and base is not target else (array,):
        if layout.may_overlap(written.shape, written.strides):
            raise ValueError(
                f"{call}: with shape {written.shape} and strides {written.strides}, elements overlap in memory "
                "and could be written twice. Work on a copy, or do not work in place."
            )
    if recorded and base._requires_grad and base._history is None:
        raise RuntimeError(
            f"{call}: a leaf tensor that requires a gradient, or a view of one, cannot be changed in place. "
            "Do it under convdrop.no_grad(), or do not work in place."
        )
    if recorded and base is not target and not target._tracks_base:
        raise RuntimeError(
            f"{call}: this view was made under no_grad() or by a custom Function, so a change in place "
            "cannot be differentiated. Change a clone() of it."
        )
    return recorded


def rebase(target: V, value: V) -> V:
    """Notes that `target` has been overwritten with `value`, which is not a leaf."""
    target._array.storage.version += 1
    return _rewrite_history(target, value)


def _rewrite_history(target: V, value: V) -> V:
    if value._history is None:
        return target
    base = target if target._base is None else target._base
    # Threads may write to different parts of one base.
    with GRAPH_LOCK:
        if base is not target:
            value = record_write("write to a view", base._array, base, value, _region(base, target))
        base._history, base._index, base._requires_grad = value._node, value._index, True
        base._outdate_views(_view_history)
    return target


def _region(base: V, view: V) -> Region:
    whole, part = base._array, view._array
    offset = (part.address - whole.address) // whole.dtype.itemsize
    return Region(whole.shape, whole.strides, part.shape, part.strides, offset)


def _view_history(base: V, view: V) -> Node:
    if not view._tracks_base:
        return view_node("view", base, _lost_history)
    region = _region(base, view)
    distinct = [size if stride else min(size, 1) for size, stride in zip(region.shape, region.strides, strict=True)]
    return view_node("view", base, TakeRule(region._replace(shape=tuple(distinct))))


def _lost_history(cotangent: V, wanted: Sequence[bool]) -> list[V]:
    raise RuntimeError(
        "backward: a custom Function returned a view of its input, and that input was then changed in place. "
        "Return a clone() from the Function."
    )


def as_element(call: str, value: float, target: V) -> V:
    return constant(representable(call, value, target._array.dtype), target)


def copy_into(call: str, target: V, source: V) -> V:
    check_writable(call, target, source)
    out, shape, dtype = target._array, source._array.shape, source._array.dtype
    out.overwritten().fill(source._array.apart_from(out))
    return _rewrite_history(
        target,
        record(
            call,
            out,
            ("input", target, zero_gradient),
            ("source", source, lambda c: cast(sum_to(c, shape), dtype)),
        ),
    )


def update(call: str, operator: Operator, target: V, *others: V | float) -> V:
    """target = operator(target, *others), where all have the target's dtype."""
    out, operands = target._array, [target, *others]
    recorded = False
    for source in operands:
        if isinstance(source, Variable):
            recorded |= check_writable(call, target, source)
    arrays = [each._array.apart_from(out) if isinstance(each, Variable) else each for each in operands]
    # The derivative may need values that are about to be overwritten.
    copies: dict[int, V] = {}
    for at in operator.saves(operands) if recorded else ():
        each = operands[at] if at < len(operands) else None
        if isinstance(each, Variable) and (each._array.storage.root is out.storage.root or each._array.overlaps(out)):
            operands[at] = copies[id(each)] = copies[id(each)] if id(each) in copies else clone(each)
    out.overwritten().assign(operator.name, *arrays)
    return _rewrite_history(target, operator.record(out, operands))

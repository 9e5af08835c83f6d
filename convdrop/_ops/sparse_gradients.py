"""Keeps the backward pass linear when a tensor is read or written a slice at a time.

The gradient of a slice is zero outside it, and that of a write to a slice differs from its cotangent only inside it.
So the engine carries the first as a `Patch`, and adds it to a `Buffer` that it may change in place.

The bits are those of the dense rules in regions.py. With `create_graph`, the nodes are also recorded at the moments
at which those rules would record theirs, since that fixes the order of the sums in higher derivatives.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from convdrop._array import Array, elementwise
from convdrop._graph.variable import Variable
from convdrop._ops.arithmetic import add
from convdrop._ops.regions import Region, TakeRule, WriteRule, record_take, record_write
from convdrop._ops.views import PermuteRule, ReshapeRule, sum_to


class Patch(NamedTuple):
    """A gradient that is `values` in `region`, and +0 elsewhere."""

    variable: Variable  # has the gradient's shape, dtype, device and history, but not its values
    values: Array
    region: Region
    part: Variable | None  # `values` with their history, if the last node recorded is their write to zeros


class Buffer:
    """A gradient in memory that nothing else refers to."""

    __slots__ = ("array", "signed", "variable")

    def __init__(self, variable: Variable, array: Array, signed: Array) -> None:
        """`variable` has the values and the history. No element of `array` outside its view `signed` is -0."""
        self.variable, self.array, self.signed = variable, array, signed

    def within(self, region: Region) -> Array:
        fitted = region.under(self.array.strides)
        if fitted is None:
            self.array = self.signed = region.laid_out(self.array)
        return (fitted or region).within(self.array)

    def add(self, patch: Patch) -> "Buffer":
        inside = self.within(patch.region)
        sums = elementwise("add", inside, patch.values)
        # Outside the patch, a dense sum would add +0. That changes only -0, and only the first time.
        self.signed.assign("add", self.signed, 0.0)
        self.signed = inside.fill(sums)
        if patch.part is not None and self.variable._array is self.array:
            # One node for the write and the sum, so that the next derivative can keep its Buffer too.
            self.variable = record_write("add", self.array, self.variable, patch.part, patch.region, adds=True)
        else:
            self.variable = add.record(self.array, [self.variable, patch.variable])
        return self


Gradient = Variable | Patch | Buffer


def _buffer(gradient: Gradient) -> Buffer:
    if isinstance(gradient, Buffer):
        return gradient
    if isinstance(gradient, Patch):
        array = gradient.region.empty(gradient.values).fill(0)
        inside = gradient.region.within(array).fill(gradient.values)
        return Buffer(Variable._of(array, gradient.variable._node), array, inside)
    array = gradient._array.copy()
    return Buffer(gradient, array, array)


def dense(gradient: Any) -> Any:
    """A plain variable for a gradient, which must not be used again. None stays None."""
    return _buffer(gradient).variable if type(gradient) in (Patch, Buffer) else gradient


def described(gradient: Any) -> Any:
    """A variable of the gradient's shape, dtype and device, whose values must not be read."""
    return gradient.variable if type(gradient) in (Patch, Buffer) else gradient


def plus(total: Gradient, gradient: Gradient) -> Gradient:
    """Neither may be used again."""
    if isinstance(gradient, Patch):
        return _buffer(total).add(gradient)
    if isinstance(total, Patch) and isinstance(gradient, Buffer):
        return gradient.add(total._replace(part=None))
    result: Variable = add(dense(total), dense(gradient))
    return result


def backward(rule: object, cotangent: Any, wanted: Sequence[bool]) -> list[Gradient | None] | None:
    """What `rule` gives, in sparse form. None if only the rule itself can say."""
    if type(rule) is TakeRule:
        return [_scattered(cotangent, rule.region)]
    if type(rule) is WriteRule and wanted[0]:
        return _split(_buffer(cotangent), rule, wanted[1])
    if type(cotangent) is Patch and isinstance(rule, PermuteRule | ReshapeRule):
        return _rearranged(cotangent, rule)
    return None


def _written_to_zeros(part: Variable, region: Region) -> Variable:
    """Only the history of that write. Its memory is one element."""
    shape = region.whole_shape
    return record_write("put", part._array.view(shape, (0,) * len(shape)), None, part, region)


def _scattered(cotangent: Gradient, region: Region) -> Patch:
    """The cotangent of a view, as a patch of the tensor that was viewed."""
    if isinstance(cotangent, Patch) and cotangent.region.whole_shape == region.shape:
        inner = cotangent.region.under(region.strides)
        if inner is not None:
            place = region._replace(shape=inner.shape, strides=inner.strides, offset=region.offset + inner.offset)
            return Patch(_written_to_zeros(cotangent.variable, region), cotangent.values, place, None)
    part = sum_to(dense(cotangent), region.shape)
    # A copy, since a custom backward may write to the cotangent while the patch waits for its sum.
    return Patch(_written_to_zeros(part, region), part._array.copy(), region, part)


def _rearranged(patch: Patch, rule: PermuteRule | ReshapeRule) -> list[Gradient | None] | None:
    strides = rule.source_strides(patch.region.whole_shape, patch.region.whole_strides)
    if strides is None:
        return None
    (variable,) = rule(patch.variable, [True])
    region = patch.region._replace(whole_shape=variable._array.shape, whole_strides=strides)
    return [Patch(variable, patch.values, region, None)]


def _split(buffer: Buffer, rule: WriteRule, part_is_wanted: bool) -> list[Gradient | None]:
    """The gradients of the tensor that was written to, and of what was written."""
    cotangent, inside = buffer.variable, buffer.within(rule.region)
    part = inside.copy() if part_is_wanted else None
    if not rule.adds:
        inside.fill(0)
        buffer.variable = record_write("put", buffer.array, cotangent, None, rule.region)
    return [buffer, None if part is None else record_take(part, cotangent, rule.region)]

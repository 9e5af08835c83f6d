"""How a convolution applies the chain that finishes it.

The chain's first links become an *epilogue* (kernels/conv/epilogue.h) if they have its form and the output's channels
are dense. The rest go through the operator table, one task's outputs at a time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

from convdrop._backend.cpu.in_python import Placed
from convdrop._backend.cpu.planner.problem import Axis
from convdrop._backend.protocol import Chain, Operand, Value
from convdrop._core.layout import Strides
from convdrop._native import finish as native

# A pixel with fewer channels leaves most of the epilogue's lanes idle.
_LEAST_EPILOGUE_CHANNELS = 8


class ChannelOperand(NamedTuple):
    place: int  # among the chain's arrays


class Epilogue(NamedTuple):
    links: int = 0  # that it stands for
    arrays: int = 0  # in those links
    affine: tuple[ChannelOperand | float, ...] = ()  # the mean, scale and shift
    residual: int | None = None  # its place among the arrays
    activation: str | None = None
    limits: tuple[float, ...] = ()


class FinishPlan(NamedTuple):
    epilogue: Epilogue
    rest: Chain  # in which Value(0) is the epilogue's result
    # In bytes, along four axes of positions and the channels: the output's, then each array's of `rest`.
    strides: list[int]
    order: list[int]  # of those five axes, from the output's innermost


def _is_array(operand: object) -> TypeGuard[Operand]:
    return hasattr(operand, "address")


def _is_number(operand: object) -> bool:
    return isinstance(operand, (int, float))


def arrays_of(chain: Chain) -> list[Operand]:
    return [each for _, operands in chain for each in operands if _is_array(each)]


def layout_of(operand: Operand) -> Placed:
    return Placed(0, operand.shape, operand.strides, operand.dtype)


def layouts_of(chain: Chain) -> Chain:
    """The same chain, holding on to no memory."""
    return tuple([(name, tuple([layout_of(a) if _is_array(a) else a for a in operands])) for name, operands in chain])


def key_of(layouts: Chain) -> tuple[Any, ...]:
    """Numbers go by their text, since 0.0 equals -0.0 and NaN equals nothing."""
    return tuple([(name, *[repr(a) if _is_number(a) else a for a in operands]) for name, operands in layouts])


def _broadcast_strides(array: Operand, out: Operand) -> Strides:
    """0 along every axis on which the array does not vary."""
    own = [stride if size > 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True)]
    return (0,) * (len(out.shape) - len(own)) + tuple(own)


def _stride_along(axis: Axis, array: Operand, out: Operand) -> int | None:
    """In bytes. None if the planner's axis joins several of the output's, along which the array has no one stride."""
    if axis.size == 1:
        return 0
    itemsize = out.dtype.itemsize
    by_output_stride = {
        stride * itemsize: (size, own * itemsize)
        for size, stride, own in zip(out.shape, out.strides, _broadcast_strides(array, out), strict=True)
        if size > 1
    }
    covered, stride = by_output_stride[axis.strides.output]
    while covered < axis.size:
        size, outer = by_output_stride[covered * axis.strides.output]
        if outer != covered * stride:
            return None
        covered *= size
    return stride


def _with_link(epilogue: Epilogue, name: str, operands: Sequence[Any], out: Operand) -> Epilogue | None:
    """None if the link is not a later stage than any that the epilogue has."""
    value, first = Value(epilogue.links), epilogue.arrays
    if name in ("add", "mul") and operands[1] == value:
        operands = operands[::-1]
    if type(operands[0]) is not Value or operands[0] != value or epilogue.activation:
        return None
    others = list(operands[1:])
    longer = epilogue._replace(links=epilogue.links + 1, arrays=first + sum(map(_is_array, others)))
    if name == "leak" and others[0] == value:
        del others[0]
    if name in ("relu", "clamp", "leak"):
        is_plain = all(_is_number(each) and each == each for each in others)
        return longer._replace(activation=name, limits=tuple(others)) if is_plain else None
    if epilogue.residual is not None:
        return None
    strides = [_broadcast_strides(each, out) for each in others if _is_array(each)]
    if name == "add" and strides == [_broadcast_strides(out, out)]:
        return longer._replace(residual=first)
    per_channel = (0, 1) + (0,) * (len(out.shape) - 2)
    if epilogue.links or Value in map(type, others) or any(each != per_channel for each in strides):
        return None
    places = iter(range(first, longer.arrays))
    given = [ChannelOperand(next(places)) if _is_array(each) else each for each in others]
    # Subtracting +0, multiplying by 1 and adding -0 each leave any value as it is.
    forms = {"normalize": given, "mul": [0.0, *given, -0.0], "add": [0.0, 1.0, *given], "sub": [*given, 1.0, -0.0]}
    return longer._replace(affine=tuple(forms[name])) if name in forms else None


def _longest_epilogue(chain: Chain, out: Operand) -> Epilogue:
    best = found = Epilogue()
    if out.strides[1] != 1 or out.shape[1] < _LEAST_EPILOGUE_CHANNELS:
        return best
    for name, operands in chain:
        longer = _with_link(found, name, operands, out)
        if longer is None:
            break
        found = longer
        later = [each.number for _, rest in chain[found.links :] for each in rest if type(each) is Value]
        if min(later, default=found.links) >= found.links:
            best = found
    return best


def plan_finish(chain: Chain, out: Operand, axes: Sequence[Axis]) -> FinishPlan | None:
    """None if some array cannot be walked along these axes of the output's positions."""
    epilogue = _longest_epilogue(chain, out)
    rest = tuple(
        [
            (name, tuple([Value(a.number - epilogue.links) if type(a) is Value else a for a in operands]))
            for name, operands in chain[epilogue.links :]
        ]
    )
    strides = []
    for array in (out, *arrays_of(rest)):
        for axis in axes:
            if (stride := _stride_along(axis, array, out)) is None:
                return None
            strides.append(stride)
        strides.append(_broadcast_strides(array, out)[1] * out.dtype.itemsize)
    return FinishPlan(epilogue, rest, strides, sorted(range(len(axes) + 1), key=lambda axis: abs(strides[axis])))


def can_finish(out: Operand, finish: Chain) -> bool:
    """Whether a convolution that writes `out` should apply the chain too. It reads layouts alone."""
    arrays = arrays_of(finish)
    if len(finish) > native.MOST_LINKS or len(arrays) > native.MOST_ARRAYS:
        return False
    # A task's share of an array that lies in another order is scattered, so a pass of its own would be no slower.
    own = _broadcast_strides(out, out)
    innermost = min(range(len(own)), key=lambda axis: (own[axis] == 0, abs(own[axis])))
    return all(_broadcast_strides(each, out)[innermost] in (0, own[innermost]) for each in arrays)

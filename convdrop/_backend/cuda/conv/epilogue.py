"""Cuts a convolution's finish into the `Epilogue` of gpu/conv/epilogue.cu, and the links that are left for a chain."""

from collections.abc import Sequence
from typing import Any

from convdrop._backend.cuda.ops.chain import Link
from convdrop._backend.cuda.plan import DeviceOperand, Field, as_real
from convdrop._backend.protocol import Value

_NONE, _RELU, _CLAMP, _LEAK = range(4)  # `Activation`


def split(out: DeviceOperand, bias: DeviceOperand | None, finish: Sequence[Link]) -> tuple[list[Field], list[Link]]:
    """The `Epilogue`'s fields, and the links that are left. In those, Value(0) is the epilogue's result."""
    fields: list[Field] = [0, 0] if bias is None else [bias.address, bias.strides[0]]
    taken = 0
    # A stage gives its fields if it can take the link, and else has those that turn it off.
    for stage, skipped in ((_normalization, [0] * 6), (_residual, [0]), (_activation, [_NONE, 0, 0])):
        found = stage(out, Value(taken), *finish[taken]) if _can_overwrite(finish, taken) else None
        fields += found or skipped
        taken += found is not None
    rest: list[Link] = [
        (name, [Value(each.number - taken) if isinstance(each, Value) else each for each in operands])
        for name, operands in finish[taken:]
    ]
    return fields, rest


def _can_overwrite(finish: Sequence[Link], at: int) -> bool:
    """Whether link `at` exists, and no later link needs a value from before it. The epilogue keeps only one."""
    later = [each for _, operands in finish[at + 1 :] for each in operands if isinstance(each, Value)]
    return at < len(finish) and all(each.number > at for each in later)


def _steps(out: DeviceOperand, operand: DeviceOperand) -> list[int]:
    strides = operand.strides_over(out.shape)
    return [stride if size > 1 else 0 for size, stride in zip(out.shape, strides, strict=True)]


def _normalization(out: DeviceOperand, value: Value, name: str, operands: Sequence[Any]) -> list[Field] | None:
    if name != "normalize" or operands[0] != value:
        return None
    fields: list[Field] = []
    for at, operand in enumerate(operands[1:]):
        if isinstance(operand, DeviceOperand):
            batch, channel, *spatial = _steps(out, operand)
            if batch or any(spatial):
                return None
            fields += operand.address, channel
        elif at == 2 and type(operand) is int and not operand:  # a shift of 0
            fields += 0, 0
        else:
            return None
    return fields


def _residual(out: DeviceOperand, value: Value, name: str, operands: Sequence[Any]) -> list[Field] | None:
    others = [each for each in operands if each != value]
    if name != "add" or len(others) != 1 or not isinstance(others[0], DeviceOperand):
        return None
    return [others[0].address] if _steps(out, others[0]) == _steps(out, out) else None


def _activation(out: DeviceOperand, value: Value, name: str, operands: Sequence[Any]) -> list[Field] | None:
    numbers = [as_real(each) for each in operands if isinstance(each, int | float)]
    if name == "relu" and operands[0] == value:
        return [_RELU, 0.0, 0.0]
    if name == "clamp" and operands[0] == value and len(numbers) == 2:
        return [_CLAMP, *numbers]
    if name == "leak" and operands[0] == operands[1] == value and numbers:
        return [_LEAK, *numbers, 0.0]
    return None

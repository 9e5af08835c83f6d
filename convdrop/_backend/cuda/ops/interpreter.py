"""The `Code` of gpu/ops/interpreter.cu: a few operators, whose values stay in a thread's registers."""

from collections.abc import Sequence
from typing import NamedTuple

from convdrop._backend.cuda.constants import constant, light_operators, operator_numbers
from convdrop._backend.cuda.plan import Field, as_real

_REGISTERS, _MOST_INSTRUCTIONS, _MOST_NUMBERS, _NO_INDEX = (
    constant("ops/interpreter.cu", name) for name in ("kRegisters", "kInstructions", "kNumbers", "kNoIndex")
)
_FIRST_NUMBER, _FIRST_ARRAY = _REGISTERS, _REGISTERS + _MOST_NUMBERS
_INSTRUCTION_BYTES = 12


class Load(NamedTuple):
    array: int


class Result(NamedTuple):
    instruction: int


class Instruction(NamedTuple):
    operator: str
    operands: Sequence[Load | Result | float]
    store: int | None = None  # the array that takes its result


class Code(NamedTuple):
    fields: list[Field]
    is_light: bool  # whether all its operators are among CONVDROP_LIGHT_OPERATORS


def assembled(instructions: Sequence[Instruction]) -> Code | None:
    """None if it would take too many instructions, numbers or registers."""
    last_uses = {
        each.instruction: at
        for at, (_, operands, _) in enumerate(instructions)
        for each in operands
        if type(each) is Result
    }
    free = list(range(_REGISTERS))
    registers: dict[int, int] = {}  # by the instruction whose result they hold
    numbers: list[float] = []
    text = bytearray()
    for at, (name, operands, store) in enumerate(instructions):
        sources = []
        for operand in operands:
            if isinstance(operand, Load):
                sources.append(_FIRST_ARRAY + operand.array)
            elif isinstance(operand, Result):
                sources.append(registers[operand.instruction])
            else:
                sources.append(_FIRST_NUMBER + len(numbers))
                numbers.append(as_real(operand))
        free += [register for earlier, register in registers.items() if last_uses[earlier] == at]
        if at in last_uses:
            if not free:
                return None
            registers[at] = free.pop()
        head = operator_numbers()[name], len(sources), registers.get(at, _NO_INDEX)
        text += bytes([*head, _NO_INDEX if store is None else store, *sources]).ljust(_INSTRUCTION_BYTES, b"\0")
    if len(instructions) > _MOST_INSTRUCTIONS or len(numbers) > _MOST_NUMBERS:
        return None
    packed = memoryview(text.ljust(_MOST_INSTRUCTIONS * _INSTRUCTION_BYTES, b"\0")).cast("Q")
    fields: list[Field] = [len(instructions), *numbers, *[0] * (_MOST_NUMBERS - len(numbers)), *packed]
    return Code(fields, all(each.operator in light_operators() for each in instructions))

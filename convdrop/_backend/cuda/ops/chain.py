"""Plans gpu/ops/chain.cu, which runs one operator or a chain of them on floats, with 32-bit indices."""

from collections.abc import Sequence

from convdrop._backend.cuda.common.strided import is_small, loops_in_memory_order, padded_loops, small_divisors, volume
from convdrop._backend.cuda.constants import THREADS, constant
from convdrop._backend.cuda.launch import Launch, half_words
from convdrop._backend.cuda.ops import elementwise
from convdrop._backend.cuda.ops.interpreter import Instruction, Load, Result, assembled
from convdrop._backend.cuda.plan import DeviceOperand, Plan
from convdrop._backend.protocol import Value
from convdrop._core.counts import ceil_div
from convdrop._core.dtypes import DType
from convdrop._core.layout import strides_like

_RANK, _MOST_ARRAYS = constant("ops/chain.cu", "kChainRank"), constant("ops/chain.cu", "kChainArrays")

Link = tuple[str, Sequence[DeviceOperand | float | Value]]


def operator(
    plan: Plan, name: str, dtype: DType, out: DeviceOperand, operands: Sequence[DeviceOperand | float]
) -> None:
    is_conversion = name.startswith("to_") or out.dtype.kind not in "fb"
    if dtype.kind != "f" or is_conversion or not _in_one_launch(plan, dtype, out, [(name, operands)]):
        elementwise.general(plan, name, dtype, out, operands)


def chain(plan: Plan, out: DeviceOperand, links: Sequence[Link]) -> None:
    """Value(0) is what `out` holds."""
    if _in_one_launch(plan, out.dtype, out, links):
        return
    values, strides = [out], strides_like(out.shape, out.shape, out.strides)
    with plan.borrowing_scratch():
        for name, operands in links:
            values.append(out if len(values) == len(links) else plan.temporary(out.dtype, out.shape, strides))
            given = [values[each.number] if isinstance(each, Value) else each for each in operands]
            operator(plan, name, out.dtype, values[-1], given)


def _in_one_launch(plan: Plan, dtype: DType, out: DeviceOperand, links: Sequence[Link]) -> bool:
    """Adds that launch, or gives False if the kernel cannot take these links."""
    arrays = [out]

    def source_of(operand: DeviceOperand | float | Value) -> Load | Result | float:
        if isinstance(operand, Value):
            return Result(operand.number - 1) if operand.number else Load(0)
        if not isinstance(operand, DeviceOperand):
            return operand
        arrays.append(operand)
        return Load(len(arrays) - 1)

    instructions = [Instruction(name, list(map(source_of, operands))) for name, operands in links]
    code = assembled([*instructions[:-1], instructions[-1]._replace(store=0)])
    loops = loops_in_memory_order(out.shape, [each.strides_over(out.shape) for each in arrays])
    fits = len(loops) <= _RANK and len(arrays) <= _MOST_ARRAYS and is_small(loops)
    if code is None or not fits or plan.budget.kernel == "general":
        return False
    loops = padded_loops(loops, _RANK)
    counts = [ceil_div(loops[0].size, 4), *[loop.size for loop in loops[1:]]]
    threads, spare = counts[0] * volume(loops[1:]), _MOST_ARRAYS - len(arrays)
    flags = sum([1 << at for at, each in enumerate(arrays) if each.dtype.kind != "f"])
    strides = [loop.strides[at] for at in range(len(arrays)) for loop in loops] + [0] * (_RANK * spare)
    fixed = half_words(threads, loops[0].size, flags, *small_divisors(*counts[:-1]), *strides)
    kernel = "chain" if not code.is_light else "light_chain" if len(links) > 1 else "light_operator"
    launch = Launch("ops/elementwise", kernel, ceil_div(threads, THREADS), THREADS, fixed)
    plan.add(launch, dtype, *code.fields, *[each.address for each in arrays], *[0] * spare)
    return True

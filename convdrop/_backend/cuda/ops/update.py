"""Plans gpu/ops/update.cu, which runs the same statements on many rows of dense arrays."""

from collections.abc import Sequence
from math import prod

from convdrop._backend.cuda.common.strided import loops_in_memory_order
from convdrop._backend.cuda.constants import THREADS, constant
from convdrop._backend.cuda.launch import INT32_LIMIT, Launch
from convdrop._backend.cuda.ops import chain
from convdrop._backend.cuda.ops.interpreter import Code, Instruction, Load, Result, assembled
from convdrop._backend.cuda.plan import DeviceOperand, Extent, Field, Plan
from convdrop._backend.protocol import Column, Statement
from convdrop._core.counts import ceil_div
from convdrop._core.layout import extent

_TABLE_WORDS = constant("ops/update.cu", "kTableWords")

Row = Sequence[DeviceOperand]


def update(plan: Plan, statements: Sequence[Statement], rows: Sequence[Row]) -> bool:
    width, written = len(rows[0]), {target.number for _, target, _ in statements}
    code = _code(statements, width)
    if code is None:
        return False
    for row in rows:
        for column, array in enumerate(row):
            (low, high), size = extent(array.shape, array.strides), array.dtype.itemsize
            plan.extents.append(Extent(array.address.slot, low * size, high * size, column in written))
    dense = [row for row in rows if _is_dense(row)]
    most = _TABLE_WORDS // (1 + width)  # a row takes a word for its head, and one for each array
    for first in range(0, len(dense), most):
        _add_table(plan, code, dense[first : first + most])
    for row in rows:
        if not _is_dense(row):
            _add_one_by_one(plan, statements, row)
    return True


def _code(statements: Sequence[Statement], width: int) -> Code | None:
    latest: dict[int, Load | Result] = {column: Load(column) for column in range(width)}
    instructions = list[Instruction]()
    for name, (target,), operands in statements:
        sources = [latest[each.number] if isinstance(each, Column) else each for each in operands]
        latest[target] = Result(len(instructions))
        instructions.append(Instruction(name, sources, target if target < width else None))
    return assembled(instructions)


def _is_dense(row: Row) -> bool:
    """Whether its arrays are runs of memory, in one order."""
    inner, *outer = loops_in_memory_order(row[0].shape, [each.strides for each in row])
    return not outer and inner.size < INT32_LIMIT and (inner.size == 1 or set(inner.strides) == {1})


def _add_table(plan: Plan, code: Code, rows: Sequence[Row]) -> None:
    table, blocks = list[Field](), 0
    for row in rows:
        count = prod(row[0].shape)
        table += blocks | count << 32, *[each.address for each in row]
        blocks += ceil_div(count, 4 * THREADS)
    launch = Launch("ops/elementwise", "light_update" if code.is_light else "update", blocks, THREADS, b"")
    plan.add(
        launch, rows[0][0].dtype, *code.fields, len(rows), 1 + len(rows[0]), *table, *[0] * (_TABLE_WORDS - len(table))
    )


def _add_one_by_one(plan: Plan, statements: Sequence[Statement], row: Row) -> None:
    columns, shape, dtype = dict(enumerate(row)), row[0].shape, row[0].dtype
    with plan.borrowing_scratch():
        for name, (target,), operands in statements:
            given = [columns[each.number] if isinstance(each, Column) else each for each in operands]
            if target not in columns:
                columns[target] = plan.temporary(dtype, shape)
            chain.operator(plan, name, dtype, columns[target], given)

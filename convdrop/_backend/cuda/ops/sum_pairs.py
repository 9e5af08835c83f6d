"""Plans two sums side by side: of the first operand, and of a term of all the operands.

gpu/ops/reduce.cu sums their chunks, and names the terms. gpu/ops/sum_pairs.cu merges the chunks.
"""

from collections.abc import Sequence

from convdrop._backend.cuda.ops import reduce, rows
from convdrop._backend.cuda.plan import DeviceOperand, Field, Plan
from convdrop._core.layout import Shape


def _add(plan: Plan, sums: reduce.ChunkSums, first: DeviceOperand, second: DeviceOperand) -> None:
    launch = sums.launch._replace(blocks=2 * sums.launch.blocks)
    plan.add(launch, first.dtype, second.address, first.address, *sums.operands)


def add_up(
    plan: Plan, term: str, first: DeviceOperand, second: DeviceOperand, shape: Shape, operands: Sequence[DeviceOperand]
) -> None:
    """`first` and `second` take the sums, and are dense in one layout."""
    sums = reduce.chunk_sums(f"sum_pair_{term}", first, shape, operands)
    if sums.chunks == 1:
        _add(plan, sums, first, second)
    else:
        flat = [each._replace(shape=(sums.results,), strides=(1,)) for each in (first, second)]
        add_and_merge(plan, sums, "merge_pair", [], flat)


def add_and_merge(
    plan: Plan, sums: reduce.ChunkSums, kernel: str, leading: Sequence[Field], vectors: Sequence[DeviceOperand | None]
) -> None:
    """`kernel` merges the chunks by `merged_pair`. Its other operands are `vectors`, with a value for each result."""
    dtype = next(each.dtype for each in vectors if each)
    first, second = (plan.temporary(dtype, (sums.chunks, sums.results)) for _ in range(2))
    _add(plan, sums, first, second)
    # The kernel takes no sum in lanes, so a warp does for any number of chunks.
    rows.add(plan, kernel, leading, first, [second, *vectors], [0], longest_sum=0)

"""Plans gpu/common/pairwise.cu, which merges chunks."""

from convdrop._backend.cuda.common.strided import ThreadLoop, divisors, nest, volume
from convdrop._backend.cuda.constants import constant
from convdrop._backend.cuda.launch import Launch, over_threads
from convdrop._backend.cuda.plan import Plan, Pointer
from convdrop._core.counts import ceil_div
from convdrop._core.dtypes import DType

_RADIX = constant("common/pairwise.cu", "kMergeRadix")


def _launch(count: int, size: int, loops: tuple[ThreadLoop, ...] | None) -> Launch:
    loops = loops or (ThreadLoop(size, (1, 1)),)
    threads = volume(loops) * ceil_div(count, _RADIX)
    return over_threads("common/pairwise", "merge", threads, count, size, *divisors(volume(loops)), *nest(loops, 2))


def merge(
    plan: Plan,
    dtype: DType,
    target: Pointer,
    source: Pointer,
    count: int,
    size: int,
    loops: tuple[ThreadLoop, ...] | None = None,
) -> None:
    """Merges `count` chunks of `size` elements. `loops` run over the target and a chunk, where their layouts differ."""
    if count <= _RADIX:
        plan.add(_launch(count, size, loops), dtype, target, source)
        return
    trees = ceil_div(count, _RADIX)
    roots = plan.scratch(trees * size * dtype.itemsize)
    plan.add(_launch(count, size, None), dtype, roots, source)
    merge(plan, dtype, target, roots, trees, size, loops)

"""Plans gpu/ops/sort.cu."""

from convdrop._backend.cuda.common.strided import divisors
from convdrop._backend.cuda.launch import over_threads
from convdrop._backend.cuda.plan import DeviceOperand, Plan, Pointer
from convdrop._core.counts import ceil_div
from convdrop._core.dtypes import DType, int64

_FIRST_RUN = 32  # keys that are sorted by counting, before any merge


def argsort(plan: Plan, out: DeviceOperand, keys: DeviceOperand) -> None:
    sort_rows(plan, keys.dtype, out.address, keys.address, *keys.shape)


def sort_rows(plan: Plan, dtype: DType, out: Pointer, keys: Pointer, rows: int, length: int) -> None:
    merges = (ceil_div(length, _FIRST_RUN) - 1).bit_length()
    spare = plan.scratch(int64.itemsize * rows * length if merges else 0)
    # Passes go back and forth, and the last must end in `out`.
    written, read = (spare, out) if merges % 2 else (out, spare)
    launch = over_threads("ops/sort", "sort_runs", rows * length, rows, *divisors(length))
    plan.add(launch, dtype, written, read, keys, _FIRST_RUN)
    for level in range(merges):
        written, read = read, written
        plan.add(launch._replace(kernel="merge_runs"), dtype, written, read, keys, _FIRST_RUN << level)

"""Plans gpu/ops/moments.cu."""

from convdrop._backend.cuda.common.strided import loops_over, nest, reduction_axes, volume
from convdrop._backend.cuda.constants import SUM_CHUNK, THREADS
from convdrop._backend.cuda.launch import Launch, words
from convdrop._backend.cuda.plan import DeviceOperand, Plan, address_or_null, as_real, strides_or_zeros
from convdrop._core.counts import ceil_div
from convdrop._core.layout import Shape

# In the order of `Rescaling` in include/moments.h, with the kernel of each.
RESCALINGS = {
    "rescale_squares": "rescale_squares",
    "rescale_cubes": "rescale_squares",
    "rescale_powers": "rescale_powers",
}


def _add(
    plan: Plan,
    kernel: str,
    out: DeviceOperand,
    shape: Shape,
    x: DeviceOperand,
    center: DeviceOperand | None = None,
    squares: DeviceOperand | None = None,
    number: float = 0.0,
    kind: int = 0,
) -> None:
    operands = out, x, center, squares
    kept_axes, reduced_axes = reduction_axes(out.shape, out.strides)
    kept = loops_over(shape, [strides_or_zeros(each, shape) for each in operands], kept_axes)
    reduced = loops_over(shape, [x.strides_over(shape)], reduced_axes)
    # A block recomputes its unsettled rows one after another, so the longer the rows, the fewer it takes.
    rows = min(THREADS, ceil_div(SUM_CHUNK, volume(reduced)))
    fixed = words(kind, rows, *nest(kept, len(operands)), *nest(reduced, 1))
    launch = Launch("ops/moments", kernel, ceil_div(volume(kept), rows), THREADS, fixed)
    plan.add(launch, out.dtype, *map(address_or_null, operands), as_real(number))


def take_means(plan: Plan, sums: DeviceOperand, shape: Shape, x: DeviceOperand) -> None:
    """Turns the sums of the rows of `x` into their means."""
    _add(plan, "take_means", sums, shape, x)


def rescale(
    plan: Plan,
    term: str,
    out: DeviceOperand,
    shape: Shape,
    x: DeviceOperand,
    center: DeviceOperand | float,
    squares: DeviceOperand,
    number: float,
) -> None:
    """A center that is a number is 0. `number` is eps, or the exponent."""
    array = center if isinstance(center, DeviceOperand) else None
    _add(plan, RESCALINGS[term], out, shape, x, array, squares, number, list(RESCALINGS).index(term))

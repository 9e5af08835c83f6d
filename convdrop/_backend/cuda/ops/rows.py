"""Plans the kernels over gpu/ops/rows.cu, in which a warp or a block takes a whole row: a channel, a group or a token.

A row is the elements along `axes`.
"""

from collections.abc import Sequence
from math import prod

from convdrop._backend.cuda.common.strided import loops_over, nest, padded_loops, small_divisors, volume
from convdrop._backend.cuda.constants import SUM_CHUNK, WARP, constant
from convdrop._backend.cuda.launch import INT32_LIMIT, Launch, half_words, words
from convdrop._backend.cuda.plan import DeviceOperand, Field, Plan, address_or_null, strides_or_zeros
from convdrop._core.counts import ceil_div
from convdrop._core.layout import Shape, Strides

_RANK = constant("ops/rows.cu", "kRowRank")
_WARP_TEAMS, _BLOCK_WARPS = constant("ops/teams.cu", "kWarpTeams"), constant("ops/teams.cu", "kBlockWarps")
# Above so many elements, rows that are few or lie across memory are sooner summed in chunks by the whole device.
_LARGEST_IN_ANY_LAYOUT, _FEWEST_ROWS = 1 << 20, 32


def length_of(shape: Shape, axes: Sequence[int]) -> int:
    return prod([shape[axis] for axis in axes])


def suits_shape(shape: Shape, axes: Sequence[int]) -> bool:
    """The test for a primitive that a frozen model records, since its passes may then change the strides."""
    size, length = prod(shape), length_of(shape, axes)
    fits = sum([shape[axis] > 1 for axis in axes]) <= _RANK and length < INT32_LIMIT // 2
    return fits and (size <= _LARGEST_IN_ANY_LAYOUT or size >= _FEWEST_ROWS * length)


def suits_layout(x: DeviceOperand, axes: Sequence[int]) -> bool:
    along_memory = any(abs(x.strides[axis]) == 1 for axis in axes if x.shape[axis] > 1)
    return suits_shape(x.shape, axes) and (along_memory or prod(x.shape) <= _LARGEST_IN_ANY_LAYOUT)


def _row_nest(shape: Shape, strides: Sequence[Strides], axes: Sequence[int]) -> bytes:
    """A `RowNest` in row-major order."""
    loops = padded_loops(loops_over(shape, strides, reversed(axes)), _RANK)
    counts = half_words(volume(loops), *small_divisors(*[loop.size for loop in loops[:-1]]))
    return counts + words(*[stride for loop in loops for stride in loop.strides])


def add(
    plan: Plan,
    kernel: str,
    leading: Sequence[Field],
    x: DeviceOperand,
    others: Sequence[DeviceOperand | None],
    axes: Sequence[int],
    longest_sum: int,
    more_nests: Sequence[Sequence[int]] = (),
) -> None:
    """The kernel's parameters are `leading`, the `RowOperands` of `x` and the others, and a `RowNest` for each more."""
    shape, operands = x.shape, [x, *others]
    strides = [strides_or_zeros(each, shape) for each in operands]
    rows = loops_over(shape, strides, [axis for axis in reversed(range(len(shape))) if axis not in axes])
    fixed = words(*nest(rows, len(operands))) + b"".join(
        _row_nest(shape, strides, each) for each in (axes, *more_nests)
    )
    if longest_sum <= SUM_CHUNK:  # which is all that a warp can add up
        team, blocks, warps = "warp", ceil_div(volume(rows), _WARP_TEAMS), _WARP_TEAMS
    else:
        team, blocks, warps = "block", volume(rows), _BLOCK_WARPS
    launch = Launch("ops/rowwise", f"{kernel}_by_{team}", blocks, WARP * warps, fixed)
    plan.add(launch, x.dtype, *leading, *map(address_or_null, operands))

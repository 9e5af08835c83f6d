"""Plans gpu/conv/depthwise_weight_grad.cu."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from convdrop._backend.cuda.common.strided import divisors, small_divisors
from convdrop._backend.cuda.constants import THREADS, constant
from convdrop._backend.cuda.conv.chunks import CHUNK, WeightGradProblem
from convdrop._backend.cuda.conv.micro_kernel import LARGEST_COORDINATE
from convdrop._backend.cuda.launch import Launch, half_words, words
from convdrop._core.counts import ceil_div

_PATCH_BYTES = constant("conv/depthwise_weight_grad.cu", "kPatchBytes")
_SLABS = [CHUNK >> halvings for halvings in range(5)]  # the positions that may be staged at a time
_ENOUGH_CHAINS = 96  # in a block: beyond three warps of them, a longer slab is worth more


class _PatchShape(NamedTuple):
    chains: int
    slab: int
    groups: int
    out_channels: int


def _patch_options(problem: WeightGradProblem, itemsize: int) -> Iterator[_PatchShape]:
    """For each length of slab, as many chains as the block's threads and shared memory allow."""
    capacity, rows = _PATCH_BYTES // itemsize, problem.taps * problem.channels
    for slab in _SLABS:
        x_elements, g_elements = problem.channels * (problem.span(slab) | 1), slab | 1
        out_channels = min(problem.out_channels, THREADS // rows, (capacity - x_elements) // g_elements)
        if out_channels > 0:
            whole_groups = min(
                problem.groups, THREADS // (rows * out_channels), capacity // (x_elements + out_channels * g_elements)
            )
            groups = whole_groups if out_channels == problem.out_channels else 1
            yield _PatchShape(groups * out_channels * rows, slab, groups, out_channels)


def plan(problem: WeightGradProblem, itemsize: int) -> Launch | None:
    """For one chunk. None if not even one chain's operands fit in shared memory, or a channel is too large."""
    # A shorter slab has capacity for more chains, but stages its overlap with the next more often.
    options = _patch_options(problem, itemsize)
    best = max(options, key=lambda each: (min(each.chains, _ENOUGH_CHAINS), each.slab), default=None)
    outputs, padded = [axis.outputs for axis in problem.axes], [axis.padded for axis in problem.axes]
    if best is None or prod(padded) >= LARGEST_COORDINATE:
        return None
    columns, groups = ceil_div(problem.out_channels, best.out_channels), ceil_div(problem.groups, best.groups)
    counts = divisors(problem.taps * problem.channels, best.out_channels, columns, groups)
    # Odd pitches spread the channels over the banks.
    staging = best.groups, best.slab, problem.span(best.slab) | 1, best.slab | 1, problem.span(1)
    fixed = words(*problem.fields(problem.channels), *counts, *staging, *divisors(prod(outputs)))
    fixed += half_words(*small_divisors(*outputs, *padded))
    return Launch("conv/depthwise_weight_grad", "chunk_patches", columns * groups, THREADS, fixed)

"""Plans gpu/conv/direct_weight_grad.cu."""

from convdrop._backend.cuda.common.strided import divisors
from convdrop._backend.cuda.constants import THREADS
from convdrop._backend.cuda.conv.chunks import WeightGradProblem
from convdrop._backend.cuda.launch import Launch, over_threads
from convdrop._core.counts import ceil_div


def plan(problem: WeightGradProblem) -> Launch:
    """For one chunk."""
    rows, quads = problem.taps * problem.channels, ceil_div(problem.out_channels, 4)
    threads = problem.groups * quads * rows
    counts = divisors(ceil_div(threads, THREADS), rows, quads)
    return over_threads("conv/direct_weight_grad", "chunk_direct", threads, *problem.fields(problem.channels), *counts)

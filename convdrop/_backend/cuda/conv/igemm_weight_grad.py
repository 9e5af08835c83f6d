"""Plans gpu/conv/igemm_weight_grad.cu."""

from math import prod

from convdrop._backend.cuda.common.strided import divisors
from convdrop._backend.cuda.conv.chunks import CHUNK, WeightGradProblem
from convdrop._backend.cuda.conv.micro_kernel import LARGEST_COORDINATE, TILES, choose_tile
from convdrop._backend.cuda.launch import Launch, words
from convdrop._core.counts import ceil_div, round_up


def pitch_of(problem: WeightGradProblem) -> int:
    """Channels are padded to whole quads, so that a quad of rows has one tap."""
    return round_up(problem.channels, 4)


def fits(problem: WeightGradProblem) -> bool:
    sides = problem.taps * pitch_of(problem), problem.out_channels
    return all(axis.fits_a_tile for axis in problem.axes) and max(sides) < LARGEST_COORDINATE


def plan(problem: WeightGradProblem, itemsize: int, multiprocessors: int, forced: str | None) -> Launch:
    """For one chunk."""
    rows = problem.taps * pitch_of(problem)
    depth, products = min(problem.positions, CHUNK), problem.groups * problem.chunks
    tile = choose_tile(TILES[itemsize], rows, problem.out_channels, depth, products, multiprocessors, forced)
    counts = ceil_div(rows, tile.rows), ceil_div(problem.out_channels, tile.columns), problem.groups
    fixed = words(*problem.fields(pitch_of(problem)), *divisors(*counts))
    return Launch("conv/igemm_weight_grad", f"chunk_{tile.name}", prod(counts), tile.threads, fixed)

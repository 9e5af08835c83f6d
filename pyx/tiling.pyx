"""What conv_tiling and weight_grad_tiling share. They choose what the lanes span, the tile, the blocks and the tasks.

No choice here can change a bit of the result. Costs are rough cycles on a core with two FMA units;
they only have to rank the kinds of lanes.
"""

from math import isqrt

from convdrop._native.kernels cimport kPieceBytes
from convdrop._native.layouts import CHANNEL_LANES, GROUP_LANES, MASKED_LANES, POINT_LANES, ceil_div, round_up
from convdrop._native.runtime import IS_INTEL, second_cache_size

MOST_SKIPPING_TAPS = 9  # on one axis; more would make too many classes
ROOMY = second_cache_size() >= 1 << 20
NO_LOOKAHEAD = 0, 1 << 62


class Budget:
    """Sizes in bytes unless named otherwise. Tests shrink them, so that small operands cross every edge."""

    lanes = (CHANNEL_LANES, POINT_LANES, GROUP_LANES, MASKED_LANES)
    stencils = True
    slow_second_cache = IS_INTEL  # it cannot feed 64-byte vectors from rows that lie apart, or that straddle lines
    panels = 288 << 10 if ROOMY else 160 << 10  # a block of weights
    sums = 160 << 10  # a block of their gradient
    window = 320 << 10 if ROOMY else 160 << 10
    weights_window = 480 << 10  # the most that it grows to share the passes over the weights
    largest_window = 1536 << 10
    large_weights = 1 << 20
    only_window = 3 << 20  # of the one box that large weights call for
    cached = 10 << 20  # activations larger than this are fetched a task ahead
    trees = 8 << 20  # for each worker
    cycles_per_worker = 10_000
    cycles_per_task = 100_000
    turning_points = 16  # the most of a weight gradient that kernels/turning.h takes
    rolling_share = 0.8  # of the lanes, which a narrow plane must fill for kernels/rolling.h
    skip_share = 0.025  # of an axis's taps
    skip_work = 4096  # multiply-adds at each position

    def __init__(self, **sizes):
        vars(self).update(sizes)


def even_block(size, most, multiple):
    """The block size, a multiple of `multiple`, that cuts `size` most evenly into blocks of at most about `most`."""
    if size <= most:
        return size
    return min(size, round_up(ceil_div(size, ceil_div(size, max(1, most // multiple) * multiple)), multiple))


def largest(limit, fits):
    """Close to the largest count up to `limit` that fits, or 1."""
    if fits(limit):
        return limit
    low = 1
    while limit > low + 1 + low // 16:
        middle = max(low + 1, isqrt(low * limit))
        low, limit = (middle, limit) if fits(middle) else (low, middle)
    return low


def tile_height(problem, lanes, width, points):
    """Each point takes a pointer. Spilling some only pays in the narrowest tile, or to do with one tile."""
    most = problem.tile_points[width]
    if lanes == MASKED_LANES:
        return min(most, problem.mask_registers)
    return most if width == 1 or points <= most else min(most, 7)


def is_cached(problem, budget, depth=0):
    """Whether fetching ahead would cost more than it saves. A deep reduction has the time to fetch even from the last cache."""
    activations = problem.positions * problem.groups * (problem.channels + problem.outs) * problem.itemsize
    return activations <= (budget.cached // 4 if depth >= 256 else budget.cached)


def look_ahead(problem, budget, size, steps):
    """For tasks that touch `size` bytes in `steps` steps of a tile: the most pieces to fetch, and the longest run."""
    pieces = ceil_div(min(size, budget.largest_window), kPieceBytes)
    return 2 * pieces + 64, max(1024 // (problem.vector * problem.itemsize), 2 * steps // pieces)


def choose_width(problem, lanes, columns, points, widest=None):
    """The tile width, and the cycles for one step of the reduction over all of `points` and `columns`."""
    def cycles(width):
        tiles = ceil_div(points, tile_height(problem, lanes, width, points))
        height = points / tiles
        loads = height * (1.4 if lanes in (POINT_LANES, MASKED_LANES) else 1) + width
        # The vector operand streams from the second cache.
        streamed = height if lanes in (POINT_LANES, MASKED_LANES) else width
        if lanes == GROUP_LANES and problem.channels > 1:
            streamed = 3 * (height + width)
        return tiles * (max(height * width / 2, loads / 2, 4) + loads / 40 + streamed / 8)

    best = None
    for width in range(1, min(columns, widest or columns, len(problem.tile_points)) + 1):
        whole, tail = divmod(columns, width)
        cost = whole * cycles(width) + (cycles(tail) if tail else 0)
        # Panels of whole cache lines pack and stream best.
        if lanes == CHANNEL_LANES and width & (width - 1):
            cost *= 1.02
        if best is None or cost < best[1]:
            best = width, cost
    return best


def copy_cycles(problem, planar_from, planar_to, channels, gap=1):
    """For each element that is packed or unpacked. One side may hold only every `gap`-th element of a row."""
    row = problem.axes[3].size
    if planar_from and planar_to and gap > 1:
        return 0.6 if gap == 2 and row >= 8 else 1.2
    if planar_from and planar_to or channels == 1:
        return (0.05 if row >= 2 * problem.vector else 0.08) * problem.itemsize if row >= 8 else 1.0
    if not planar_from and not planar_to:
        return 0.05 * problem.itemsize if channels >= 8 else 0.5 if channels >= 4 else 1.0
    if min(row, channels) >= 8:
        return (0.08 if problem.vector * problem.itemsize == 64 else 0.11) * problem.itemsize
    return 0.7 if min(row, channels) >= 4 else 1.2


def choose_skips(problem, budget, allowed):
    """Skipping splits the work into classes, so it has to save enough."""
    return [
        allowed and axis.pads and axis.taps <= MOST_SKIPPING_TAPS and axis.padded_share() >= budget.skip_share for axis in problem.axes
    ]


def skip_all(problem, allowed):
    """However little it saves, skipping all padding lets the source be read where it lies. None if that cannot be."""
    if allowed and all([axis.taps <= MOST_SKIPPING_TAPS for axis in problem.axes if axis.pads]):
        return [axis.pads for axis in problem.axes]


def share_out(cycles, threads, budget):
    """How many workers the job is worth, and how many tasks let them finish together."""
    workers = max(1, min(threads, int(cycles / budget.cycles_per_worker)))
    return workers, 1 if workers == 1 else workers * max(1, min(16, int(cycles / workers / budget.cycles_per_task)))


def choose(kind, problem, threads, budget, may_skip):
    """The cheapest tiling. `kind` is GatherChoice or WeightGradChoice."""
    def offers(lanes):
        if lanes == MASKED_LANES:
            return kind.can_mask(problem)
        return lanes != GROUP_LANES or problem.groups > 1 or len(budget.lanes) == 1

    # A budget that allows only masks gets packed points where masks cannot be used.
    offered = [lanes for lanes in budget.lanes if offers(lanes)] or [POINT_LANES]
    choices = [kind(problem, lanes, budget, may_skip) for lanes in offered]
    return min(choices, key=lambda choice: choice.cycles).tiling(threads)

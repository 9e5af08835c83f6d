"""Cuts the weight gradient into blocks of sums, boxes of positions, and parts that are summed apart."""

from math import gcd, isqrt, prod

from convdrop._backend.cpu.planner.igemm.layouts import Block
from convdrop._backend.cpu.planner.igemm.weight_grad_model import WeightGradModel
from convdrop._backend.cpu.planner.sizes import even_block, largest
from convdrop._core.counts import ceil_div, round_up
from convdrop._native import igemm_weight_grad
from convdrop._native.pairwise import slots_needed


def _is_starved(model: WeightGradModel) -> bool:
    """Whether this is a channels-last 1x1 kernel that waits for a slow L2.

    Larger blocks of sums pass over its operands less often, and smaller boxes make space for them.
    """
    problem = model.problem
    return model.tuning.slow_l2 and problem.wide_vectors and problem.taps == 1 and not problem.planar_source


def channel_pairs(model: WeightGradModel, workers: int) -> int:
    """How many pairs of an input and an output channel a block has the space to sum, in one unit."""
    problem, tuning = model.problem, model.tuning
    space = int(tuning.sums_block_bytes * (tuning.starved_sums_growth if _is_starved(model) else 1))
    space = min(space, tuning.merge_tree_bytes // (tuning.merge_trees_per_worker * slots_needed(model.chunks, 2)))
    if model.chunks < tuning.balanced_tasks_per_worker * workers:
        # There are too few chunks to share out evenly, so each worker needs a block of its own.
        weights = problem.groups * problem.in_channels * problem.taps * problem.out_channels
        space = min(space, ceil_div(weights * problem.itemsize, workers))
    return max(1, space // (problem.itemsize * model.group_lanes * problem.taps))


def _choose_channels(model: WeightGradModel, pairs: int) -> tuple[int, int]:
    """The input and output channels of a block. Each operand is packed once for each block of the other."""
    problem, tuning, panel = model.problem, model.tuning, model.tile.width * model.out_lanes
    source_cost = min(problem.taps, prod([axis.stride for axis in problem.axes]))
    most = max(int(isqrt(pairs * source_cost) * tuning.out_channel_preference), pairs // problem.in_channels)
    if model.source_in_place and not model.gradient_in_place:
        most = min(most, max(tuning.packed_out_channels, panel))
    elif problem.planar_output:
        run = min(tuning.planar_gradient_positions, problem.positions)
        most = min(most, tuning.sums_block_bytes // (problem.itemsize * model.group_lanes * run))
    out_channels = even_block(problem.out_channels, min(most, pairs), panel)
    if model.over_points:
        multiple = problem.vector
    else:
        multiple = tuning.channel_block_multiple if pairs >= tuning.channel_block_multiple * out_channels else 1
    return even_block(problem.in_channels, pairs // out_channels, multiple), out_channels


def choose_block(model: WeightGradModel, workers: int) -> Block:
    problem, tuning = model.problem, model.tuning
    pairs = channel_pairs(model, workers)
    in_channels, out_channels = _choose_channels(model, pairs)
    padded_out_channels = round_up(out_channels, model.out_lanes)
    source_streams = model.source_in_place and problem.planar_source

    def footprint(positions: int, groups: int) -> int:
        box = problem.box_of(positions)
        window = 0 if source_streams else problem.window_entries(box) * in_channels
        return round_up(groups, model.group_lanes) * (window + prod(box) * padded_out_channels) * problem.itemsize

    groups = min(problem.groups, model.group_lanes)
    # A window's worth for each operand that stays in the cache.
    space = tuning.window_bytes * (1 if source_streams or _is_starved(model) else 2)
    has_whole_groups = (in_channels, out_channels) == (problem.in_channels, problem.out_channels)
    if problem.groups > 1 and has_whole_groups and not (problem.planar_source and problem.planar_output):
        # Channels-last memory is streamed best with all its groups at once.
        streamed = model.streamed_positions()
        space = max(space, min(tuning.largest_window_bytes // 2, footprint(streamed, problem.groups)))
        units = min(space // footprint(streamed, groups), pairs // (in_channels * padded_out_channels))
        groups = even_block(problem.groups, units * groups, model.group_lanes)
    limit = min(problem.positions, tuning.most_box_chunks * igemm_weight_grad.CHUNK)
    positions = largest(limit, lambda count: footprint(count, groups) <= space)
    return Block(problem.box_of(positions), groups, in_channels, out_channels)


def choose_parts(model: WeightGradModel, blocks: int, workers: int, sums_bytes: int) -> int:
    """The ranges of positions that are summed apart.

    Each costs a merge, so there are only as many as give every worker the same number of tasks.
    """
    tuning, chunks = model.tuning, model.chunks
    if blocks >= tuning.unsplit_blocks_per_worker * workers:
        return 1
    # Small sums merge for nothing, and with more tasks the others can help a worker that is held up.
    is_cheap = sums_bytes <= tuning.small_sums_bytes and chunks >= tuning.small_sums_chunks_per_worker * workers
    rounds = ceil_div(tuning.balanced_tasks_per_worker, blocks) if workers > 1 and is_cheap else 1
    parts = min(rounds * workers // gcd(blocks, workers), model.problem.positions // igemm_weight_grad.CHUNK)
    space = workers * tuning.merge_tree_bytes
    while parts > 1 and blocks * parts * slots_needed(chunks, parts) * sums_bytes > space:
        parts -= 1
    return max(1, parts)


def _span_cycles(model: WeightGradModel, block: Block, workers: int) -> float:
    """Of the busiest worker. Each task reads its own share of both operands, and parts are merged afterwards."""
    problem, tuning = model.problem, model.tuning
    blocks = ceil_div(problem.in_channels, block.in_channels) * ceil_div(problem.out_channels, block.out_channels)
    sums_bytes = model.sums_layout(block)[1]
    parts = choose_parts(model, blocks, workers, sums_bytes)
    positions = min(problem.positions, ceil_div(model.chunks, parts) * igemm_weight_grad.CHUNK)
    share = block.in_channels * block.out_channels / (problem.in_channels * problem.out_channels)
    read = (block.in_channels + block.out_channels) * problem.itemsize * tuning.transpose_byte_cycles
    task = positions * (model.cycles * share / problem.positions + read) + tuning.task_cycles
    merge = (parts > 1) * parts * sums_bytes * tuning.transpose_byte_cycles
    return ceil_div(blocks * parts, workers) * task + ceil_div(blocks, workers) * merge


def evened(model: WeightGradModel, block: Block, workers: int) -> Block:
    """For many threads: the block, or a smaller one that fills their last round of tasks better."""
    problem, divisors, panel = model.problem, model.tuning.channel_divisors, model.tile.width * model.out_lanes
    multiple = problem.vector if model.over_points else min(block.in_channels, model.tuning.channel_block_multiple)
    ins = {even_block(problem.in_channels, int(block.in_channels / each), multiple) for each in divisors}
    outs = {even_block(problem.out_channels, int(block.out_channels / each), panel) for each in divisors}
    smaller = [block._replace(in_channels=i, out_channels=o) for i in sorted(ins) for o in sorted(outs)]
    return model.evenest(block, smaller, lambda each: _span_cycles(model, each, workers))

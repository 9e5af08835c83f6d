"""Cuts the forward pass or the input gradient into boxes of outputs and blocks of weights."""

from math import prod

from convdrop._backend.cpu.planner.igemm.forward_model import ForwardModel
from convdrop._backend.cpu.planner.igemm.layouts import Block
from convdrop._backend.cpu.planner.sizes import even_block, largest
from convdrop._backend.cpu.planner.tuning import Lanes
from convdrop._core.counts import ceil_div, round_up
from convdrop._native import igemm


def _storable_box(model: ForwardModel, positions: int) -> list[int]:
    problem, box = model.problem, model.box_of(positions)
    if model.lanes == Lanes.POINTS and model.stores_in_place:
        # The last box of a row must hold a whole vector too, or its stores would reach into the one before.
        while 0 < problem.width.size % box[-1] < problem.vector:
            box[-1] = min(problem.width.size, box[-1] + problem.vector)
    return box


def _footprint(model: ForwardModel, positions: int, groups: int, out_channels: int) -> int:
    """The bytes of a box's window and of its staged results."""
    problem, box, elements = model.problem, model.box_of(positions), 0
    if model.over_points or not model.reads_in_place:
        elements += problem.window_entries(box, model.over_points) * problem.in_channels
    if not model.stores_in_place:
        elements += prod(box) * round_up(out_channels, model.out_lanes)
    return round_up(groups, model.group_lanes) * elements * problem.itemsize


def _choose_weight_block(model: ForwardModel, least_blocks: int) -> tuple[int, int]:
    """The output channels of a block, and the most groups that it may have."""
    problem, block_bytes = model.problem, model.tuning.weight_block_bytes
    for_workers = ceil_div(problem.out_channels, ceil_div(least_blocks, model.units))
    most = min(block_bytes // model.weight_bytes(1), for_workers)
    out_channels = even_block(problem.out_channels, most, model.width * model.out_lanes)
    if out_channels < problem.out_channels:
        return out_channels, model.group_lanes
    units = block_bytes // model.weight_bytes(round_up(out_channels, model.out_lanes))
    return out_channels, max(1, min(units, model.units // least_blocks)) * model.group_lanes


def _most_positions(
    model: ForwardModel, space: int, least: int, groups: int, out_channels: int, blocks: int, tasks: int
) -> int:
    """The bound on a box that does not come from its `_footprint`."""
    problem, tuning = model.problem, model.tuning
    table_limit = space // igemm.POINT_BYTES * (problem.vector if model.over_points else 1)
    limit = min(max(least, ceil_div(problem.positions, ceil_div(tasks, blocks))), table_limit)
    if model.lanes == Lanes.MASKED:
        # Each call lists the masks afresh, so a box takes no more samples than make it worth half a worker.
        samples = next((axis.size for axis in problem.axes[:-1] if axis.size > 1 and axis.pointwise), 1)
        worthwhile = int(problem.positions * blocks * tuning.cycles_per_worker / 2 / model.cycles)
        mask_limit = space // problem.taps * problem.vector // igemm.MASK_BYTES
        limit = min(limit, mask_limit, max(problem.positions // samples, worthwhile))
    if not model.over_points and model.reads_in_place:
        # The source takes space in the cache though it is not packed, and so does an output that is prefetched.
        over_groups = model.lanes == Lanes.GROUPS
        channels = problem.in_channels + (0 if over_groups or model.is_cached() else out_channels)
        cached = max(least, space // (groups * channels * problem.itemsize))
        limit = min(limit, cached * (tuning.group_box_growth if over_groups else 1))
    is_heavy = model.depth >= tuning.store_bound_depth and problem.out_channels >= tuning.many_out_channels
    if model.over_points and is_heavy and not model.is_cached(model.depth):
        # The next box is prefetched beside this one, so each gets half the space.
        pixel_bytes = groups * (problem.in_channels + out_channels) * problem.itemsize
        limit = min(limit, max(tuning.least_box_vectors * problem.vector, tuning.window_bytes // 2 // pixel_bytes))
    return max(1, limit)


def _overlap_cycles(model: ForwardModel, box: list[int]) -> float:
    """Of packing again what neighbouring windows share. Only a machine with few registers has been timed for it."""
    problem = model.problem
    if model.reads_in_place or not problem.machine.has_few_registers:
        return 0
    each, whole = (problem.window_entries(sides, model.over_points) for sides in (box, problem.sizes))
    entries = problem.positions / prod(box) * each - whole
    return entries * problem.groups * problem.in_channels * problem.itemsize * model.tuning.copy_byte_cycles


def _fits_in_one_box(model: ForwardModel, groups: int, out_channels: int) -> bool:
    problem = model.problem
    pixels = problem.positions / model.phases if problem.machine.has_few_registers else problem.positions
    table, source = problem.positions * igemm.POINT_BYTES, pixels * groups * problem.in_channels * problem.itemsize
    packed = _footprint(model, problem.positions, groups, out_channels)
    return max(table, source, packed) <= model.tuning.single_box_bytes


def choose_block(model: ForwardModel, workers: int) -> Block:
    problem, tuning = model.problem, model.tuning
    tasks_each = min(tuning.most_tasks_per_worker, int(model.cycles / workers / tuning.cycles_per_task))
    tasks = 1 if workers == 1 else workers * max(1, tasks_each)
    least = model.least_positions()
    # If there are few boxes of that size, the blocks of weights have to keep the workers busy.
    wanted = min(tasks, tuning.balanced_tasks_per_worker * workers)
    out_channels, most_groups = _choose_weight_block(model, ceil_div(wanted, max(1, problem.positions // least)))

    # The weights pass through the cache once for each box, so large ones call for large boxes.
    groups, unit_weights = min(problem.groups, model.group_lanes), model.weight_bytes(problem.out_channels)
    for_weights = min(unit_weights, tuning.weight_sharing_window_bytes)
    for_classes = _footprint(model, least, groups, out_channels) if any(model.skips) else 0
    space = max(tuning.window_bytes, min(tuning.largest_window_bytes, max(for_weights, for_classes)))
    planar = problem.planar_source and problem.planar_output
    if not planar and problem.groups > groups:
        # Channels-last memory is streamed best with all its groups at once.
        units = space // max(1, _footprint(model, model.streamed_positions(), groups, out_channels))
        groups = even_block(problem.groups, min(most_groups, units * groups), model.group_lanes)
    blocks = ceil_div(problem.groups, groups) * ceil_div(problem.out_channels, out_channels)

    # With one box, each block of weights is packed by the worker that uses it. The window then streams, slowly.
    has_large_weights = not model.over_points and unit_weights * model.units > tuning.large_weights_bytes
    if has_large_weights and blocks >= 2 * workers and _fits_in_one_box(model, groups, out_channels):
        return Block(list(problem.sizes), groups, problem.in_channels, out_channels)

    limit = _most_positions(model, space, least, groups, out_channels, blocks, tasks)
    positions = largest(limit, lambda count: _footprint(model, count, groups, out_channels) <= space)
    if _overlap_cycles(model, model.box_of(positions)) > tuning.overlap_share * model.cycles:
        space = max(space, tuning.overlapping_window_bytes)
        positions = largest(limit, lambda count: _footprint(model, count, groups, out_channels) <= space)
    box = _storable_box(model, positions)
    if planar and problem.groups > groups:
        # Small planes: take more groups, up to half the space, as long as enough tasks are left.
        units = space // 2 // _footprint(model, positions, groups, out_channels)
        most = min(most_groups, units * groups, problem.groups * problem.count_boxes(box) // tasks)
        groups = even_block(problem.groups, most, model.group_lanes)
    return Block(box, groups, problem.in_channels, out_channels)


def _span_cycles(model: ForwardModel, block: Block, workers: int) -> float:
    """Of the busiest worker. Each of its tasks may have to pack a window, and reads its weights afresh."""
    problem, tuning = model.problem, model.tuning
    blocks = ceil_div(problem.groups, block.groups) * ceil_div(problem.out_channels, block.out_channels)
    outputs = block.positions * block.groups * block.out_channels
    read = problem.window_entries(block.box, model.over_points) + problem.taps * block.out_channels
    task = model.cycles * outputs / (problem.positions * problem.groups * problem.out_channels) + tuning.task_cycles
    task += read * block.groups * problem.in_channels * problem.itemsize * tuning.copy_byte_cycles
    return ceil_div(blocks * problem.count_boxes(block.box), workers) * task


def evened(model: ForwardModel, block: Block, workers: int) -> Block:
    """For many threads: the block, or a smaller one that fills their last round of tasks better."""
    tuning, panel = model.tuning, model.width * model.out_lanes
    boxes = [_storable_box(model, max(1, int(block.positions / divisor))) for divisor in tuning.box_divisors]
    sizes = [
        even_block(model.problem.out_channels, int(block.out_channels / each), panel)
        for each in tuning.channel_divisors
    ]
    # A block of several groups has all their channels.
    counts = sizes if block.groups <= model.group_lanes else [block.out_channels]
    smaller = [block._replace(box=box, out_channels=count) for box in boxes for count in dict.fromkeys(counts)]
    return model.evenest(block, smaller, lambda each: _span_cycles(model, each, workers))

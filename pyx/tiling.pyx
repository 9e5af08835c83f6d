"""Chooses what the vector lanes span, the register tile, the cache blocks and the tasks.

No choice here can change a bit of the result. Costs are rough cycles on a core with two FMA units;
they only have to rank the three kinds of lanes.
"""

from math import gcd, isqrt, prod

from convdrop._native.kernels cimport kWeightGradChunk
from convdrop._native.layouts import (
    CHANNEL_LANES, GROUP_LANES, GROUPS, IN_PLACE, INTERLEAVED, PLANAR, POINT_LANES, UNITS,
    blocked, ceil_div, connect, lane_counts, panel_layout, round_up, spread, window_layout,
)
from convdrop._native.pairwise import slots_needed


class Budget:
    """Sizes in bytes unless named otherwise. Tests shrink them, so that small operands cross every edge."""

    lanes = (CHANNEL_LANES, POINT_LANES, GROUP_LANES)
    cached = 1 << 20
    slide = True
    stencils = True
    lead = 2
    wt = 8
    wrows = 4
    grows = 4
    wwindow = 320 << 10
    wblock = 160 << 10
    wskip = True
    smallk = 48
    wbox = 8
    kdepth = 320 << 10
    sweep = 0
    planar = True
    panels = 160 << 10
    window = 160 << 10
    largest_window = 1536 << 10
    trees = 8 << 20  # for each worker
    cycles_per_worker = 10_000
    cycles_per_task = 100_000
    skip_share = 0.025  # of an axis's taps
    skip_work = 4096  # multiply-adds at each position

    def __init__(self, **sizes):
        vars(self).update(sizes)


def even_block(size, most, multiple):
    """The block size, a multiple of `multiple`, that cuts `size` most evenly into blocks of at most about `most`."""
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


def choose_width(problem, lanes, columns, points):
    """The tile width, and the cycles for one step of the reduction over all of `points` and `columns`."""
    def cycles(width):
        tiles = ceil_div(points, problem.tile_points[width])
        height = points / tiles
        loads = height * (1.4 if lanes == POINT_LANES else 1) + width
        # The vector operand streams from the second cache.
        streamed = height if lanes == POINT_LANES else width
        return tiles * (max(height * width / 2, loads / 2, 4) + loads / 40 + streamed / 8)

    best = None
    for width in range(1, min(columns, len(problem.tile_points)) + 1):
        if getattr(problem, "force", 0) not in (0, width):
            continue
        whole, tail = divmod(columns, width)
        cost = whole * cycles(width) + (cycles(tail) if tail else 0)
        # Panels of whole cache lines pack and stream best.
        if lanes == CHANNEL_LANES and width & (width - 1):
            cost *= 1.02
        if best is None or cost < best[1]:
            best = width, cost
    return best


def copy_cycles(problem, planar_from, planar_to, channels):
    """For each element that is packed or unpacked."""
    row = problem.axes[3].size
    if planar_from and planar_to or channels == 1:
        return 0.05 * problem.itemsize if row >= 8 else 1.0
    if not planar_from and not planar_to:
        return 0.05 * problem.itemsize if channels >= 8 else 0.5 if channels >= 4 else 1.0
    return 0.11 * problem.itemsize if min(row, channels) >= 8 else 0.7 if min(row, channels) >= 4 else 1.2


def choose_skips(problem, budget, allowed):
    """Skipping splits the work into classes, so it has to save enough."""
    return [allowed and axis.pads and axis.taps <= 9 and axis.padded_share() >= budget.skip_share for axis in problem.axes]


def share_out(cycles, threads, budget):
    """How many workers the job is worth, and how many tasks let them finish together."""
    workers = max(1, min(threads, int(cycles / budget.cycles_per_worker)))
    return workers, 1 if workers == 1 else workers * max(1, min(16, int(cycles / workers / budget.cycles_per_task)))


class GatherChoice:
    """The cost of a forward convolution or input gradient with one kind of lanes, and then its tiling."""

    def __init__(self, problem, lanes, budget, may_skip):
        self.problem, self.lanes, self.budget = problem, lanes, budget
        size, vector, axes, row = problem.itemsize, problem.vector, problem.axes, problem.axes[3]
        self.out_lanes, self.group_lanes = lane_counts(problem, lanes)
        self.planar_source = problem.is_planar(problem.source_strides, problem.channels)
        self.planar_out = problem.is_planar(problem.position_strides, problem.outs)
        phases = prod([min(axis.phases, axis.size) for axis in axes])
        self.depth = max(1, problem.taps * problem.channels / phases)
        self.skips = choose_skips(problem, budget, may_skip and lanes != POINT_LANES and self.depth * problem.outs >= budget.skip_work)

        points = problem.positions
        if lanes == POINT_LANES:
            spilling = row.strips(row.size, False)[1] if axes[2].size > 1 else round_up(row.steps, vector)
            self.direct = (
                problem.position_strides[3] == size and row.phases == 1 and row.size >= vector
                and round_up(row.size, vector) * self.depth <= spilling * (self.depth + 8)
            )
            covered = round_up(row.size, vector) if self.direct else min(spilling, round_up(row.steps, vector))
            points = ceil_div(points // row.size * min(row.phases, row.size) * covered, vector)
        elif lanes == CHANNEL_LANES:
            self.direct = problem.position_strides[5] == size and problem.outs % vector == 0
        else:
            self.direct = problem.position_strides[4] == size and problem.groups % vector == 0

        self.in_place = False
        if lanes != POINT_LANES and not self.planar_source:
            if lanes == CHANNEL_LANES:
                readable = problem.source_strides[5] == size
            else:
                readable = problem.source_strides[4] == size and problem.groups % vector == 0
                if readable and may_skip and all([axis.taps <= 9 for axis in axes]):
                    self.skips = [axis.pads for axis in axes]
            self.in_place = readable and all([skip or not axis.pads for axis, skip in zip(axes, self.skips)])

        columns, units = ceil_div(problem.outs, self.out_lanes), ceil_div(problem.groups, self.group_lanes)
        self.width, step = choose_width(problem, lanes, columns, points)
        useful = prod([1 - axis.padded_share() for axis, skip in zip(axes, self.skips) if skip])
        self.cycles = units * (step * self.depth * useful + 3 * points * columns)
        if not self.in_place:
            entries = problem.entries([axis.size for axis in axes], lanes != POINT_LANES)
            cycles = copy_cycles(problem, self.planar_source, lanes == POINT_LANES, self.dense_channels(problem.channels, self.planar_source))
            self.cycles += entries * problem.groups * problem.channels * cycles
        if not self.direct:
            cycles = copy_cycles(problem, lanes == POINT_LANES, self.planar_out, self.dense_channels(problem.outs, self.planar_out))
            self.cycles += problem.positions * problem.groups * problem.outs * cycles
        self.cycles += problem.groups * problem.outs * problem.channels * problem.taps * (0.8 if lanes == POINT_LANES else 0.4)

    def dense_channels(self, channels, planar):
        """The shorter side of the transposes that pack or unpack an activation."""
        groups = self.problem.groups
        if self.lanes == POINT_LANES:
            return channels * groups
        if self.lanes == CHANNEL_LANES:
            return channels
        return groups if planar or channels == 1 else min(groups, channels)

    def choose_blocks(self, tasks):
        problem, budget, lanes = self.problem, self.budget, self.lanes
        size, dense = problem.itemsize, lanes != POINT_LANES
        out_bytes = problem.taps * problem.channels * size * self.group_lanes
        # Few positions leave the blocks to keep the workers busy.
        blocks = ceil_div(tasks, max(1, problem.positions // 96))
        units = ceil_div(problem.groups, self.group_lanes)
        most = min(budget.panels // out_bytes, ceil_div(problem.outs, ceil_div(blocks, units)))
        outs = even_block(problem.outs, most, self.width * self.out_lanes)
        padded_outs = round_up(outs, self.out_lanes)
        most_groups = max(1, min(budget.panels // (out_bytes * padded_outs), units // blocks)) * self.group_lanes
        if outs < problem.outs:
            most_groups = self.group_lanes

        def footprint(positions, groups):
            box = problem.box_of(positions, 1 if dense else problem.vector)
            window = 0 if self.in_place else problem.entries(box, dense) * problem.channels
            return round_up(groups, self.group_lanes) * size * (window + (not self.direct) * prod(box) * padded_outs)

        # The weights pass through the cache once for each box, so large ones call for large boxes.
        room = max(budget.window, min(budget.largest_window, out_bytes * problem.outs))
        groups = min(problem.groups, self.group_lanes)
        if not (self.planar_source and self.planar_out):
            # Channels-last memory is streamed best with all its groups at once.
            rows = min(problem.positions, budget.grows * problem.axes[3].size, 64 * budget.grows)
            groups = even_block(problem.groups, min(most_groups, room // max(1, footprint(rows, groups)) * groups), self.group_lanes)
        blocks = ceil_div(problem.groups, groups) * ceil_div(problem.outs, outs)
        limit = min(max(96, ceil_div(problem.positions, ceil_div(tasks, blocks))), room // 16 * (1 if dense else problem.vector))
        if self.in_place:
            limit = min(limit, max(96, room // (groups * problem.channels * size)) * (4 if lanes == GROUP_LANES else 1))
        positions = largest(max(1, limit), lambda count: footprint(count, groups) <= room)
        box = problem.box_of(positions, 1 if dense else problem.vector)
        if lanes == POINT_LANES and self.direct:
            while 0 < problem.axes[3].size % box[3] < problem.vector:
                box[3] = min(problem.axes[3].size, box[3] + problem.vector)
        if self.planar_source and self.planar_out and problem.groups > groups:
            most = min(most_groups, room // 2 // footprint(positions, groups) * groups, problem.groups * problem.boxes(box) // tasks)
            groups = even_block(problem.groups, most, self.group_lanes)
        return box, groups, outs

    def staging(self, box, window, groups, outs):
        """The layout and size of the results before they are copied to the output."""
        problem, size, vector = self.problem, self.problem.itemsize, self.problem.vector
        if self.direct:
            strides = problem.position_strides
            layout = [blocked(stride * axis.phases, axis.phases, stride) for axis, stride in zip(problem.axes, strides)]
            return [*layout, blocked(strides[4]), blocked(strides[5])], 0
        layout = []
        if self.lanes == POINT_LANES:
            # Results lie like the window, so that one vector can run on from a row into the next.
            steps = [described["step_bytes"] for described in window["axes"]]
            last = sum([(ceil_div(length, axis.phases) - 1) * step for axis, length, step in zip(problem.axes, box, steps)])
            pitch = round_up(last + vector * size, 64)
            for axis, length, step in reversed(list(zip(problem.axes, box, steps))):
                layout.insert(0, blocked(step, axis.phases, pitch))
                pitch *= min(axis.phases, length)
            pitch = spread(pitch)
            return [*layout, blocked(outs * pitch), blocked(pitch)], groups * outs * pitch
        if self.lanes == CHANNEL_LANES:
            channels = [blocked(round_up(outs, vector) * size), blocked(size)]
        else:
            channels = [blocked(size), blocked(round_up(groups, vector) * size)]
        pitch = spread(round_up(groups, self.group_lanes) * round_up(outs, self.out_lanes) * size)
        for axis, length in reversed(list(zip(problem.axes, box))):
            layout.insert(0, blocked(pitch * axis.phases, axis.phases, pitch))
            pitch *= length
        return layout + channels, pitch

    def add_prefetches(self, panels, window, results, groups, outs):
        """A tile that works on channels-last memory where it lies fetches the share of a tile to come."""
        problem, height = self.problem, self.problem.tile_points[self.width]
        repeats = min(panels["sweep"], ceil_div(groups, self.group_lanes) * ceil_div(outs, self.width * self.out_lanes))

        def ahead(step, used, reach):
            lines = ceil_div(height * step, 64 * repeats)
            wanted = 0 < step <= 2 * used * problem.itemsize and lines <= 32
            return {"lead": reach + self.budget.lead * height * step, "lines": lines if wanted else 0}

        if self.in_place:
            reach = sum([axis.reach * axis.strides[0] for axis in problem.axes if not axis.transposed])
            panels["window_ahead"] = ahead(window["axes"][3]["step_bytes"], groups * problem.channels, reach)
        if self.direct:
            panels["out_ahead"] = ahead(results[3]["outer"], groups * outs, 0)

    def tiling(self, threads):
        problem, budget, lanes = self.problem, self.budget, self.lanes
        workers, tasks = share_out(self.cycles, threads, budget)
        box, groups, outs = self.choose_blocks(tasks)
        order = IN_PLACE if self.in_place else {CHANNEL_LANES: INTERLEAVED, POINT_LANES: PLANAR, GROUP_LANES: UNITS}[lanes]
        if order == UNITS and not self.planar_source and problem.channels == 1:
            order = GROUPS
        window = window_layout(problem, box, order, groups, problem.channels, self.skips, lanes != POINT_LANES, lanes != CHANNEL_LANES)
        results, staging_bytes = self.staging(box, window, groups, outs)
        sizes = [axis.taps for axis in problem.axes[1:]] + [problem.channels]
        panels = panel_layout(problem, lanes, self.width, sizes, groups, outs, problem.weight_strides, True)
        row_bytes, window_step, row = panels["header"], window["layout"][5]["outer"], window["axes"][3]
        if problem.channels == 1 and row["strips"] == 1:
            # With one channel, a run goes along the taps of a row.
            period, axis = row["tap_period"], problem.axes[3]
            window_step = (axis.offset(period) - axis.offset(0)) // row["spacing"] * row["entry_bytes"]
            panels["layout"][3] = blocked(row_bytes * period)

        reduction = problem.taps * problem.channels
        # Vectors of points may overlap, and then a resumed chain would be run twice.
        depth = reduction if lanes == POINT_LANES else ceil_div(reduction, ceil_div(reduction * row_bytes, budget.kdepth))
        sweep = budget.sweep or groups * outs
        if lanes == POINT_LANES and (outs <= self.width or self.depth < budget.smallk) or order == UNITS:
            sweep = 1
        boxes, group_blocks, out_blocks = problem.boxes(box), ceil_div(problem.groups, groups), ceil_div(problem.outs, outs)
        steps = [ceil_div(length, axis.phases) for axis, length in zip(problem.axes, box)]
        slides = budget.slide and lanes == GROUP_LANES and problem.channels == self.width == 1 and abs(window_step) == row["step_bytes"]
        connect(panels, window, results, window_step, sweep, depth, slides)
        if lanes != POINT_LANES and problem.positions * problem.groups * (problem.channels + problem.outs) * problem.itemsize > budget.cached:
            self.add_prefetches(panels, window, results, groups, outs)
        return {
            "window": window, "panels": panels,
            "groups": problem.groups, "channels": problem.channels, "outs": problem.outs,
            "boxes": boxes, "group_block": groups, "group_blocks": group_blocks, "out_block": outs, "out_blocks": out_blocks,
            "out_strides": problem.position_strides, "results": results, "staging_bytes": staging_bytes,
            "max_points": prod(steps[:3]) * ceil_div(steps[3], problem.vector if lanes == POINT_LANES else 1),
            "max_runs": problem.taps * ceil_div(problem.channels, depth),
            "shares_panels": boxes > 1 and group_blocks * out_blocks > 1, "skips": any(self.skips),
            "workers": min(workers, boxes * group_blocks * out_blocks),
        }


class WeightGradChoice:
    """The cost of a weight gradient with one kind of lanes, and then its tiling."""

    def __init__(self, problem, lanes, budget, may_skip):
        self.problem, self.lanes, self.budget = problem, lanes, budget
        vector, axes, row = problem.vector, problem.axes, problem.axes[3]
        self.out_lanes, self.group_lanes = lane_counts(problem, lanes)
        self.planar_source = problem.is_planar(problem.source_strides, problem.channels)
        self.planar_gradient = problem.is_planar(problem.position_strides, problem.outs)
        self.skips = choose_skips(problem, budget, may_skip and budget.wskip and lanes == CHANNEL_LANES and 8 * problem.channels * problem.outs >= budget.skip_work)
        # With lanes over points, one vector can span the taps of a row as well as the channels.
        self.dense_row = row.dilation == 1 and row.taps >= row.stride and problem.channels < 256
        points = problem.taps * problem.channels
        if lanes == POINT_LANES:
            joined = row.taps if self.dense_row else 1
            points = problem.taps // joined * ceil_div(joined * problem.channels, vector)
        columns, units = ceil_div(problem.outs, self.out_lanes), ceil_div(problem.groups, self.group_lanes)
        self.width, step = choose_width(problem, lanes, columns, points)
        useful = prod([1 - axis.padded_share() for axis, skip in zip(axes, self.skips) if skip])
        self.cycles = units * (step * problem.positions * useful + 6 * points * columns)

        groups = problem.groups
        if lanes == GROUP_LANES:
            inputs = groups if self.planar_source or problem.channels == 1 else min(groups, problem.channels)
            outputs = groups if self.planar_gradient or problem.outs == 1 else min(groups, problem.outs)
        else:
            inputs, outputs = problem.channels, min(problem.outs, self.width * self.out_lanes)
        self.planar_window = lanes == CHANNEL_LANES and (self.planar_source or budget.planar)
        entries = problem.entries([axis.size for axis in axes], True)
        self.cycles += groups * problem.channels * entries * copy_cycles(problem, self.planar_source, self.planar_window, inputs)
        self.cycles += groups * problem.outs * problem.positions * copy_cycles(problem, self.planar_gradient, False, outputs)

    def choose_blocks(self, workers):
        problem, budget, lanes = self.problem, self.budget, self.lanes
        size, chunks = problem.itemsize, ceil_div(problem.positions, kWeightGradChunk)
        panel, point_lanes = self.width * self.out_lanes, problem.vector if lanes == POINT_LANES else 1
        room = min(budget.wblock, budget.trees // (4 * slots_needed(chunks, 2)))
        if chunks < 4 * workers:
            # Too few chunks to share out evenly, so the blocks must be.
            room = min(room, ceil_div(problem.groups * problem.channels * problem.taps * problem.outs * size, workers))
        pairs = max(1, room // (size * self.group_lanes * problem.taps))
        # Each operand is packed once for each block of the other.
        repeats = min(problem.taps, prod([axis.stride for axis in problem.axes]))
        if self.planar_source and problem.axes[3].stride > 1:
            repeats *= 3
        outs = even_block(problem.outs, max(isqrt(pairs * repeats) * 9 // 8, pairs // problem.channels), panel)
        if self.planar_gradient:
            outs = even_block(problem.outs, min(outs, budget.panels // (size * self.group_lanes * min(256, problem.positions))), panel)
        multiple = point_lanes if lanes == POINT_LANES else 8 if pairs >= 8 * outs else 1
        channels = even_block(problem.channels, pairs // outs, multiple)

        def footprint(positions, groups):
            box = problem.box_of(positions)
            values = problem.entries(box, True) * channels + prod(box) * round_up(outs, self.out_lanes)
            return round_up(groups, self.group_lanes) * values * size

        groups, room = min(problem.groups, self.group_lanes), budget.wwindow
        if channels == problem.channels and outs == problem.outs and not (self.planar_source and self.planar_gradient):
            rows = min(problem.positions, budget.wrows * problem.axes[3].size, 64 * budget.wrows)
            most = min(room // footprint(rows, groups), pairs // (channels * round_up(outs, self.out_lanes))) * groups
            groups = even_block(problem.groups, most, self.group_lanes)
        limit = min(problem.positions, budget.wbox * kWeightGradChunk)
        positions = largest(limit, lambda count: footprint(count, groups) <= room)
        return problem.box_of(positions), groups, channels, outs

    def accumulators(self, groups, channels, outs):
        """The layout and size of one block's sums."""
        problem, size, vector = self.problem, self.problem.itemsize, self.problem.vector
        _, depth, height, width = [axis.taps for axis in problem.axes]
        if self.lanes == POINT_LANES:
            tap = channels * size if self.dense_row else round_up(channels, vector) * size
            row = round_up(width * tap, vector * size) + vector * size * (channels < problem.channels)
            strides = [height * row, row, tap, size, outs * depth * height * row, depth * height * row]
            return strides, groups * strides[4]
        pitch = round_up(outs, self.out_lanes) * round_up(groups if self.lanes == GROUP_LANES else 1, self.group_lanes) * size
        pitch = spread(pitch)
        strides = [height * width * pitch, width * pitch, pitch, problem.taps * pitch]
        if self.lanes == CHANNEL_LANES:
            return [*strides, channels * strides[3], size], groups * channels * strides[3]
        return [*strides, size, round_up(groups, vector) * size], channels * strides[3]

    def tiling(self, threads):
        problem, budget, lanes = self.problem, self.budget, self.lanes
        workers, tasks = share_out(self.cycles, threads, budget)
        box, groups, channels, outs = self.choose_blocks(workers)
        order = UNITS if lanes == GROUP_LANES else PLANAR if self.planar_window else INTERLEAVED
        window = window_layout(problem, box, order, groups, channels, self.skips, True, lanes != CHANNEL_LANES)
        strides, result_bytes = self.accumulators(groups, channels, outs)
        results = [blocked(stride) for stride in strides]
        panels = panel_layout(problem, lanes, self.width, box, groups, outs, problem.position_strides, False)
        sweep = 1 if order == UNITS or outs <= self.width * self.out_lanes else budget.sweep or outs
        counts = [ceil_div(problem.groups, groups), ceil_div(problem.channels, channels), ceil_div(problem.outs, outs)]
        blocks, parts, row = prod(counts), 1, window["axes"][3]
        slides = budget.slide and lanes == GROUP_LANES and problem.channels == self.width == row["stride"] == row["dilation"] == 1
        if 1 < workers and blocks < min(tasks, budget.wt * workers):
            chunks, even = ceil_div(problem.positions, kWeightGradChunk), workers // gcd(blocks, workers)
            parts = max(even, min(min(tasks, budget.wt * workers) // blocks, chunks // 3) // even * even)
            parts = min(parts, problem.positions // kWeightGradChunk)
            while parts > 1 and blocks * parts * slots_needed(chunks, parts) * result_bytes > workers * budget.trees:
                parts -= 1
        return {
            "window": window, "panels": connect(panels, window, results, row["step_bytes"], sweep, kWeightGradChunk, slides),
            "groups": problem.groups, "channels": problem.channels, "outs": problem.outs, "positions": problem.positions,
            "group_block": groups, "channel_block": channels, "out_block": outs, "parts": max(1, parts),
            "group_blocks": counts[0], "channel_blocks": counts[1], "out_blocks": counts[2],
            "out_strides": problem.weight_strides, "results": results, "result_bytes": round_up(result_bytes, 64),
            "max_points": problem.taps * channels, "max_runs": min(prod(box[:3]), kWeightGradChunk),
            "skips": any(self.skips), "workers": min(workers, blocks * max(1, parts)),
        }


def choose(kind, problem, threads, budget, may_skip):
    """The cheapest tiling. `kind` is GatherChoice or WeightGradChoice."""
    problem.force = getattr(budget, 'width', 0)
    offered = [lanes for lanes in budget.lanes if lanes != GROUP_LANES or problem.groups > 1] or budget.lanes
    choices = [kind(problem, lanes, budget, may_skip) for lanes in offered]
    return min(choices, key=lambda choice: choice.cycles).tiling(threads)

"""The Tiling struct of conv.pyx. See tiling.pyx."""

from math import prod

from convdrop._native.layouts import (
    CHANNEL_LANES, GROUP_LANES, GROUPS, IN_PLACE, INTERLEAVED, MASKED_LANES, PLANAR, POINT_LANES, UNITS,
    blocked, ceil_div, connect, lane_counts, panel_layout, round_up, spread, window_layout,
)
from convdrop._native.tiling import (
    NO_LOOKAHEAD, choose_skips, choose_width, copy_cycles, even_block, is_cached, largest, look_ahead, share_out, skip_all, tile_height,
)


class GatherChoice:
    """The cost of a forward convolution or input gradient with one kind of lanes, and then its tiling."""

    @staticmethod
    def can_mask(problem):
        row = problem.axes[3]
        return (
            problem.mask_registers and row.strides[0] == problem.itemsize and row.stride == 1
            and all([axis.padding <= axis.source_size for axis in problem.axes])
        )

    def __init__(self, problem, lanes, budget, may_skip):
        self.dense = lanes in (CHANNEL_LANES, GROUP_LANES)
        self.problem, self.lanes, self.budget = problem, lanes, budget
        size, vector, axes, row = problem.itemsize, problem.vector, problem.axes, problem.axes[3]
        self.out_lanes, self.group_lanes = lane_counts(problem, lanes)
        self.planar_source = problem.is_planar(problem.source_strides, problem.channels)
        self.planar_out = problem.is_planar(problem.position_strides, problem.outs)
        phases = prod([min(axis.phases, axis.size) for axis in axes])
        self.depth = max(1, problem.taps * problem.channels / phases)
        worth_skipping = self.dense and self.depth * problem.outs >= budget.skip_work
        self.skips = choose_skips(problem, budget, may_skip and worth_skipping)

        points = problem.positions
        if lanes == POINT_LANES:
            has_rows = axes[2].size > 1 and (not axes[2].pointwise or 2 * row.size * problem.channels * size <= budget.window)
            spilling = row.strips(row.size, False)[1] if has_rows else round_up(row.steps, vector)
            self.direct = (
                problem.position_strides[3] == size and row.phases == 1 and row.size >= vector
                and round_up(row.size, vector) * self.depth <= spilling * (self.depth + 8)
            )
            covered = round_up(row.size, vector) if self.direct else min(spilling, round_up(row.steps, vector))
            points = ceil_div(points // row.size * min(row.phases, row.size) * covered, vector)
        elif lanes == MASKED_LANES:
            self.direct = problem.position_strides[3] == size and row.phases == 1
            runs_on = axes[2].stride * axes[2].strides[0] == row.steps * size
            stretch = row.steps * (axes[2].steps if runs_on else 1)
            points = ceil_div(points * round_up(stretch, vector) // stretch, vector)
        elif lanes == CHANNEL_LANES:
            self.direct = problem.position_strides[5] == size and problem.outs % vector == 0
        else:
            self.direct = problem.position_strides[4] == size and problem.groups % vector == 0

        self.in_place = lanes == MASKED_LANES
        if self.dense and not self.planar_source:
            if lanes == CHANNEL_LANES:
                readable = problem.source_strides[5] == size
            else:
                readable = problem.source_strides[4] == size and problem.groups % vector == 0
            if readable and (worth_skipping or lanes == GROUP_LANES):
                self.skips = skip_all(problem, may_skip) or self.skips
            self.in_place = readable and all([skip or not axis.pads for axis, skip in zip(axes, self.skips)])

        columns, units = ceil_div(problem.outs, self.out_lanes), ceil_div(problem.groups, self.group_lanes)
        # One panel should stay in the second cache.
        widest = max(2, 2 * budget.window // (problem.taps * problem.channels * vector * size)) if lanes == CHANNEL_LANES else None
        self.width, step = choose_width(problem, lanes, columns, points, widest)
        useful = prod([1 - axis.padded_share() for axis, skip in zip(axes, self.skips) if skip])
        self.cycles = units * (step * self.depth * useful + 3 * points * columns)
        self.shallow = lanes != GROUP_LANES and phases == 1 and self.depth <= problem.shallow_depth and problem.outs >= 16
        if self.shallow:
            self.width = min(columns, 2 if self.dense else 1)
            self.cycles = units * points * columns * (self.depth * 0.55 + 1)
        elif lanes == MASKED_LANES:
            # Unpacked rows stay in the cache less well from one panel to the next: above all if they are many.
            # Each tap also loads new masks.
            crowded = problem.taps > 1 or problem.channels > (64 if budget.slow_second_cache else 256)
            self.cycles *= (1 if columns <= self.width else 1.15 if crowded else 1.02) + 2 / (problem.channels * self.width)
        straddles = not self.dense and vector * size == 64 and row.taps > 1
        if budget.slow_second_cache and straddles and self.depth >= 400 and problem.outs > 2 * vector:
            self.cycles *= 1.12  # the taps of a row straddle lines, and a tile's share of the window outgrows the first cache
        self.height = tile_height(problem, lanes, self.width, points)
        self.steps = units * points / self.height * ceil_div(columns, self.width) * self.depth * useful
        if not self.in_place:
            entries = problem.entries([axis.size for axis in axes], lanes != POINT_LANES)
            side = self.dense_channels(problem.channels, self.planar_source)
            cycles = copy_cycles(problem, self.planar_source, lanes == POINT_LANES, side, row.stride)
            self.cycles += entries * problem.groups * problem.channels * cycles
        if not self.direct:
            side = self.dense_channels(problem.outs, self.planar_out)
            cycles = copy_cycles(problem, not self.dense, self.planar_out, side, row.phases)
            self.cycles += problem.positions * problem.groups * problem.outs * cycles
        self.cycles += problem.groups * problem.outs * problem.channels * problem.taps * (0.4 if self.dense else 0.8)

    def dense_channels(self, channels, planar):
        """The shorter side of the transposes that pack or unpack an activation."""
        groups = self.problem.groups
        if not self.dense:
            return channels * groups
        if self.lanes == CHANNEL_LANES:
            return channels
        return groups if planar or channels == 1 else min(groups, channels)

    def choose_blocks(self, workers, tasks):
        problem, budget, lanes = self.problem, self.budget, self.lanes
        size, dense = problem.itemsize, self.dense
        out_bytes = problem.taps * problem.channels * size * self.group_lanes
        # A box should fill a few tiles in each class. If there are few such boxes, the blocks keep the workers busy.
        least = max(96, 12 * prod([axis.classes() for axis, skip in zip(problem.axes, self.skips) if skip]))
        if self.shallow and not dense:
            least = 4096  # the output streams best in long rows
        blocks = ceil_div(min(tasks, 4 * workers), max(1, problem.positions // least))
        units = ceil_div(problem.groups, self.group_lanes)
        most = min(budget.panels // out_bytes, ceil_div(problem.outs, ceil_div(blocks, units)))
        outs = even_block(problem.outs, most, self.width * self.out_lanes)
        padded_outs = round_up(outs, self.out_lanes)
        most_groups = max(1, min(budget.panels // (out_bytes * padded_outs), units // blocks)) * self.group_lanes
        if outs < problem.outs:
            most_groups = self.group_lanes

        def footprint(positions, groups):
            box = problem.box_of(positions, 1 if dense else problem.vector)
            window = 0 if self.in_place and dense else problem.entries(box, dense) * problem.channels
            return round_up(groups, self.group_lanes) * size * (window + (not self.direct) * prod(box) * padded_outs)

        # The weights pass through the cache once for each box, so large ones call for large boxes.
        groups = min(problem.groups, self.group_lanes)
        for_weights = min(out_bytes * problem.outs, budget.weights_window)
        room = max(budget.window, min(budget.largest_window, max(for_weights, any(self.skips) * footprint(least, groups))))
        if not (self.planar_source and self.planar_out):
            # Channels-last memory is streamed best with all its groups at once.
            rows = min(problem.positions, 4 * problem.axes[3].size, 256)
            groups = even_block(problem.groups, min(most_groups, room // max(1, footprint(rows, groups)) * groups), self.group_lanes)
        blocks = ceil_div(problem.groups, groups) * ceil_div(problem.outs, outs)
        limit = min(max(least, ceil_div(problem.positions, ceil_div(tasks, blocks))), room // 16 * (1 if dense else problem.vector))
        if dense and out_bytes * problem.outs * units > budget.large_weights and blocks >= 2 * workers:
            # In one box, each block of large weights is packed where it is used. The window then streams, but slowly.
            source = problem.positions * max(16, groups * problem.channels * size)
            if max(source, footprint(problem.positions, groups)) <= budget.only_window:
                return problem.box_of(problem.positions), groups, outs
        if lanes == MASKED_LANES:
            samples = next((axis.size for axis in problem.axes[:3] if axis.size > 1 and axis.pointwise), 1)
            worthwhile = int(problem.positions * blocks * budget.cycles_per_worker / 2 / self.cycles)
            # Each call lists the masks afresh, so a box takes no more samples than make it worth a task.
            limit = min(limit, room // problem.taps * problem.vector // 2, max(problem.positions // samples, worthwhile))
        if self.in_place and dense:
            # What is fetched ahead takes the cache too.
            touched = problem.channels + (0 if lanes == GROUP_LANES or is_cached(problem, budget) else outs)
            limit = min(limit, max(least, room // (groups * touched * size)) * (4 if lanes == GROUP_LANES else 1))
        if not dense and self.depth >= 48 and problem.outs >= 32 and not is_cached(problem, budget, self.depth):
            limit = min(limit, max(8 * problem.vector, budget.window // 2 // (groups * (problem.channels + outs) * size)))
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
        if not self.dense:
            # Results lie like the window, so that one vector can run on from a row into the next.
            steps = [described["step_bytes"] for described in window["axes"]]
            if self.in_place:
                counts = [ceil_div(length, axis.phases) for axis, length in zip(problem.axes, box)]
                steps = [prod(counts[level + 1:]) * size for level in range(4)]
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

    def tiling(self, threads):
        problem, budget, lanes = self.problem, self.budget, self.lanes
        workers, tasks = share_out(self.cycles, threads, budget)
        box, groups, outs = self.choose_blocks(workers, tasks)
        order = IN_PLACE if self.in_place else {CHANNEL_LANES: INTERLEAVED, POINT_LANES: PLANAR, GROUP_LANES: UNITS}[lanes]
        if order == UNITS and not self.planar_source and problem.channels == 1:
            order = GROUPS
        window = window_layout(problem, box, order, groups, problem.channels, self.skips, self.dense, lanes != CHANNEL_LANES)
        results, staging_bytes = self.staging(box, window, groups, outs)
        sizes = [axis.taps for axis in problem.axes[1:]] + [problem.channels]
        panels = panel_layout(problem, lanes, self.width, sizes, groups, outs, problem.weight_strides, True)
        panels["has_gaps"] |= any(self.skips)  # the search for a weight that is not finite reads everything
        row_bytes, window_step, row = panels["header"], window["layout"][5]["outer"], window["axes"][3]
        if problem.channels == 1 and row["strips"] == 1 and lanes != MASKED_LANES:
            # With one channel, a run goes along the taps of a row.
            period, axis = row["tap_period"], problem.axes[3]
            window_step = (axis.offset(period) - axis.offset(0)) // row["spacing"] * row["entry_bytes"]
            panels["layout"][3] = blocked(row_bytes * period)

        reduction = problem.taps * problem.channels
        # Vectors of points may overlap, and then a resumed chain would be run twice.
        depth = reduction if not self.dense else ceil_div(reduction, ceil_div(reduction * row_bytes, 2 * budget.panels))
        # A short reduction is bound by its stores, which stream best one panel at a time.
        sweep = groups * outs
        if not self.dense and (outs <= self.width or self.depth < 48) or order == UNITS:
            sweep = 1
        if self.shallow and not self.dense:
            sweep = 32
        boxes, group_blocks, out_blocks = problem.boxes(box), ceil_div(problem.groups, groups), ceil_div(problem.outs, outs)
        steps = [ceil_div(length, axis.phases) for axis, length in zip(problem.axes, box)]
        slides = lanes == GROUP_LANES and problem.channels == self.width == 1 and abs(window_step) == row["step_bytes"]
        tile_steps = max(1, int(0.8 * self.steps / (boxes * group_blocks * out_blocks)))
        touched = groups * problem.itemsize * (problem.entries(box, True) * problem.channels + prod(box) * outs)
        # Short runs have no time to spare. With many outputs, there is little to fetch but rows that the hardware follows.
        hurried = not self.dense and problem.outs >= 32 and (self.depth < 32 or problem.channels * self.height * self.width < 64)
        fetches_by_itself = self.shallow or slides and self.in_place
        looks = not (fetches_by_itself or hurried or is_cached(problem, budget, self.depth))
        pieces, longest_run = look_ahead(problem, budget, touched, tile_steps) if looks else NO_LOOKAHEAD
        connect(panels, window, results, window_step, sweep, depth, slides, self.height, longest_run)
        max_points = prod(steps[:3]) * ceil_div(steps[3], 1 if self.dense else problem.vector)
        return {
            "window": window, "panels": panels,
            "groups": problem.groups, "channels": problem.channels, "outs": problem.outs,
            "boxes": boxes, "group_block": groups, "group_blocks": group_blocks, "out_block": outs, "out_blocks": out_blocks,
            "out_strides": problem.position_strides, "results": results, "staging_bytes": staging_bytes,
            "max_points": max_points, "max_runs": problem.taps * ceil_div(problem.channels, panels["longest_run"]),
            "max_masks": (lanes == MASKED_LANES) * (1 + problem.taps) * max_points, "max_pieces": pieces, "steps": tile_steps,
            "shares_panels": boxes > 1 and group_blocks * out_blocks > 1, "skips": any(self.skips),
            "workers": min(workers, boxes * group_blocks * out_blocks),
        }

"""The Tiling struct of weight_grad.pyx. See tiling.pyx."""

from math import gcd, isqrt, prod

from convdrop._native.kernels cimport kWeightGradChunk
from convdrop._native.layouts import (
    CHANNEL_LANES, GROUP_LANES, IN_PLACE, INTERLEAVED, PLANAR, POINT_LANES, UNITS,
    blocked, ceil_div, connect, lane_counts, panel_layout, panels_in_place, round_up, spread, window_layout,
)
from convdrop._native.pairwise import slots_needed
from convdrop._native.tiling import (
    NO_LOOKAHEAD, choose_skips, choose_width, copy_cycles, even_block, is_cached, largest, look_ahead, share_out, skip_all, tile_height,
)


def strip_of(width):
    """The rows that a Ring turns at a time: a power of two, and enough for a few transposes."""
    return 1 << (ceil_div(64, width) - 1).bit_length()


class WeightGradChoice:
    """The cost of a weight gradient with one kind of lanes, and then its tiling."""

    @staticmethod
    def can_mask(problem):
        return False

    def __init__(self, problem, lanes, budget, may_skip, pixels=False):
        """With `pixels`, the problem is one for kernels/pixel_sums.h, and each of its output channels counts as a group."""
        may_skip = may_skip and all([axis.always_meets_the_source() for axis in problem.axes])
        self.problem, self.lanes, self.budget = problem, lanes, budget
        vector, axes, row = problem.vector, problem.axes, problem.axes[3]
        self.out_lanes, self.group_lanes = lane_counts(problem, lanes)
        self.planar_source = problem.is_planar(problem.source_strides, problem.channels)
        self.planar_gradient = problem.is_planar(problem.position_strides, problem.outs)
        worth_skipping = lanes == CHANNEL_LANES and 8 * problem.channels * problem.outs >= budget.skip_work
        self.skips = choose_skips(problem, budget, may_skip and worth_skipping)
        # With channels last, each step takes new cache lines. A tile of narrow vectors does too little with them.
        # A slow cache makes packing pay for wide vectors too, once each value is used often.
        reused = problem.channels >= 32 and (problem.taps > 1 or max(problem.channels, problem.outs) >= 512)
        keeps_up = vector * problem.itemsize >= 64 and not (budget.slow_second_cache and reused)
        dense_rows = row.strides[0] == problem.itemsize and row.size >= 4
        readable = lanes == CHANNEL_LANES and (dense_rows or keeps_up and problem.source_strides[5] == problem.itemsize)
        if readable and worth_skipping:
            self.skips = skip_all(problem, may_skip) or self.skips
        # With lanes over points, one vector can span the taps of a row as well as the channels.
        self.dense_row = row.dilation == 1 and row.taps >= row.stride and problem.channels < 256
        points = problem.taps * problem.channels
        if lanes == POINT_LANES:
            joined = row.taps if self.dense_row else 1
            points = problem.taps // joined * ceil_div(joined * problem.channels, vector)
        columns, units = ceil_div(problem.outs, self.out_lanes), ceil_div(problem.groups, self.group_lanes)
        self.turns = (
            lanes == CHANNEL_LANES and vector > 1 and problem.outs % vector == 0 and points <= budget.turning_points
            and row.strides[1] == problem.itemsize and row.size >= vector // 2
            and problem.position_strides[5] % 2048 != 0  # or else the planes would evict each other
        )
        self.width, step = choose_width(problem, lanes, columns, points, 1 if self.turns else None)
        useful = prod([1 - axis.padded_share() for axis, skip in zip(axes, self.skips) if skip])
        self.cycles = units * (step * problem.positions * useful + 6 * points * columns)
        self.height = tile_height(problem, lanes, self.width, points)
        self.steps = units * ceil_div(points, self.height) * ceil_div(columns, self.width) * problem.positions * useful

        groups = problem.groups
        if lanes == GROUP_LANES:
            inputs = groups if self.planar_source or problem.channels == 1 else min(groups, problem.channels)
            outputs = groups if self.planar_gradient or problem.outs == 1 else min(groups, problem.outs)
        else:
            inputs, outputs = problem.channels, min(problem.outs, self.width * self.out_lanes)
        self.stencil, self.rings = pixels, pixels and not problem.has_dense_groups()
        if self.rings:
            self.steps = units * problem.positions * points
        unpadded = all([skip or not axis.pads for axis, skip in zip(axes, self.skips)])
        self.in_place = self.stencil or readable and unpadded
        if lanes == POINT_LANES:
            self.cycles *= 1.1  # its vectors lie a whole pixel apart
        if not self.in_place:
            entries = problem.entries([axis.size for axis in axes], True)
            cycles = copy_cycles(problem, self.planar_source, lanes == CHANNEL_LANES, inputs)
            self.cycles += groups * problem.channels * entries * cycles
        lane_stride, lane_count = problem.position_strides[5], problem.outs
        if lanes == GROUP_LANES:
            lane_stride, lane_count = problem.position_strides[4], groups
        self.gradient_in_place = self.stencil or self.turns or (
            lane_stride == problem.itemsize and row.strides[1] > 0 and lane_count % (self.out_lanes * self.group_lanes) == 0
            and (lanes != GROUP_LANES or problem.outs == 1) and (keeps_up or lanes != CHANNEL_LANES or points <= 4 * self.height)
        )
        if not self.gradient_in_place:
            self.cycles += groups * problem.outs * problem.positions * copy_cycles(problem, self.planar_gradient, False, outputs)

    def choose_blocks(self, workers):
        problem, budget, lanes = self.problem, self.budget, self.lanes
        size, chunks = problem.itemsize, ceil_div(problem.positions, kWeightGradChunk)
        panel, point_lanes = self.width * self.out_lanes, problem.vector if lanes == POINT_LANES else 1
        # A channels-last 1x1 waits for a slow cache. Larger blocks pass over its operands less often, and smaller boxes make room.
        starved = budget.slow_second_cache and problem.vector * size == 64 and problem.taps == 1 and not self.planar_source
        room = min(budget.sums * 9 // 5 if starved else budget.sums, budget.trees // (4 * slots_needed(chunks, 2)))
        if chunks < 4 * workers:
            # Too few chunks to share out evenly, so the blocks must be.
            room = min(room, ceil_div(problem.groups * problem.channels * problem.taps * problem.outs * size, workers))
        pairs = max(1, room // (size * self.group_lanes * problem.taps))
        if self.rings:
            # A box is only what is fetched ahead.
            positions = budget.sums // (size * problem.vector * (1 + problem.axes[2].stride * problem.axes[3].stride))
            return problem.box_of(max(1, positions)), problem.vector, problem.channels, 1
        if self.stencil:
            most = min(max(1, pairs // problem.channels) * problem.vector, 512)
            return problem.box_of(problem.positions), even_block(problem.groups, most, problem.vector), problem.channels, 1
        # Each operand is packed once for each block of the other.
        source_cost = min(problem.taps, prod([axis.stride for axis in problem.axes]))
        most = max(isqrt(pairs * source_cost) * 9 // 8, pairs // problem.channels)
        if self.in_place and not self.gradient_in_place:
            most = min(most, max(64, panel))
        elif self.planar_gradient:
            most = min(most, budget.sums // (size * self.group_lanes * min(256, problem.positions)))
        outs = even_block(problem.outs, most, panel)
        multiple = point_lanes if lanes == POINT_LANES else 8 if pairs >= 8 * outs else 1
        channels = even_block(problem.channels, pairs // outs, multiple)

        def footprint(positions, groups):
            box = problem.box_of(positions)
            values = 0 if self.in_place and self.planar_source else problem.entries(box, True) * channels
            values += prod(box) * round_up(outs, self.out_lanes)
            return round_up(groups, self.group_lanes) * values * size

        groups = min(problem.groups, self.group_lanes)
        room = budget.window * (1 if starved or self.in_place and self.planar_source else 2)
        if channels == problem.channels and outs == problem.outs and not (self.planar_source and self.planar_gradient):
            rows = min(problem.positions, 4 * problem.axes[3].size, 256)
            if problem.groups > 1:
                # Channels-last memory is streamed best with all its groups at once.
                room = max(room, min(budget.largest_window // 2, footprint(rows, problem.groups)))
            most = min(room // footprint(rows, groups), pairs // (channels * round_up(outs, self.out_lanes))) * groups
            groups = even_block(problem.groups, most, self.group_lanes)
        limit = min(problem.positions, 8 * kWeightGradChunk)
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

    def stencil_layout(self, tap):
        problem, (height, row) = self.problem, self.problem.axes[2:]
        strips = [self.rings * strip_of(width) for width in (row.source_size, row.size)]
        return {
            "group": self.stencil * problem.channels, "zero_row": self.rings * round_up(problem.row_bytes() * problem.vector, 64),
            # The kernel's rows must fit, wherever they lie in the strips.
            "ring_rows": self.rings << (height.taps + strips[0] - 2).bit_length(), "strips": strips, "tap": tap,
        }

    def tiling(self, threads):
        problem, budget, lanes = self.problem, self.budget, self.lanes
        workers, _ = share_out(self.cycles, threads, budget)
        box, groups, channels, outs = self.choose_blocks(workers)
        order = IN_PLACE if self.in_place else {CHANNEL_LANES: PLANAR, POINT_LANES: INTERLEAVED, GROUP_LANES: UNITS}[lanes]
        window = window_layout(problem, box, order, groups, channels, self.skips, True, lanes != CHANNEL_LANES)
        strides, result_bytes = self.accumulators(groups, channels, outs)
        results = [blocked(stride) for stride in strides]
        panels = panel_layout(problem, lanes, self.width, box, groups, outs, problem.position_strides, False)
        if self.gradient_in_place:
            panels_in_place(panels, self.turns)
        sweep = 1 if order == UNITS or outs <= self.width * self.out_lanes else outs
        counts = [ceil_div(problem.groups, groups), ceil_div(problem.channels, channels), ceil_div(problem.outs, outs)]
        blocks, parts, row = prod(counts), 1, window["axes"][3]
        slides = lanes == GROUP_LANES and problem.channels == self.width == row["stride"] == row["dilation"] == 1
        if blocks < 8 * workers:
            # Each part costs a merge, so take only as many as give every worker the same number of tasks.
            chunks = ceil_div(problem.positions, kWeightGradChunk)
            # Small sums merge for nothing, and more tasks let a worker that is held up be helped.
            more = ceil_div(4, blocks) if workers > 1 and result_bytes <= 32 << 10 and chunks >= 16 * workers else 1
            parts = min(more * workers // gcd(blocks, workers), problem.positions // kWeightGradChunk)
            while parts > 1 and blocks * parts * slots_needed(chunks, parts) * result_bytes > workers * budget.trees:
                parts -= 1
        tile_steps = max(1, int(0.8 * self.steps / (blocks * problem.boxes(box))))
        touched = groups * problem.itemsize * (problem.entries(box, True) * channels + prod(box) * outs)
        # The channels-last stencil fetches ahead by itself, and the narrowest tile has no time to.
        hurried = lanes == CHANNEL_LANES and self.width == 1
        looks = (self.rings or not self.stencil) and not (hurried or is_cached(problem, budget, problem.taps * problem.channels))
        pieces, longest_run = look_ahead(problem, budget, touched, tile_steps) if looks else NO_LOOKAHEAD
        connect(panels, window, results, row["step_bytes"], sweep, kWeightGradChunk, slides, self.height, longest_run)
        return {
            "window": window, "panels": panels, "max_pieces": pieces, "steps": tile_steps,
            "groups": problem.groups, "channels": problem.channels, "outs": problem.outs, "positions": problem.positions,
            "group_block": groups, "channel_block": channels, "out_block": outs, "parts": max(1, parts),
            "group_blocks": counts[0], "channel_blocks": counts[1], "out_blocks": counts[2],
            "out_strides": problem.weight_strides, "results": results, "result_bytes": round_up(result_bytes, 64),
            "max_points": problem.taps * channels,
            "max_runs": min(prod(box[:3]) * ceil_div(box[3], panels["longest_run"]), kWeightGradChunk),
            "stencil": self.stencil_layout(strides[2]),
            "skips": any(self.skips), "workers": min(workers, blocks * max(1, parts)),
        }

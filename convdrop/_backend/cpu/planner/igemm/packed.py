"""Layers with channels last whose weights were packed ahead of time, on kernels/conv/packed.h.

Such weights come from L3 or memory, so each block is prefetched during the one before. A panel that is too deep for
that is cut into *slabs*, each of which a whole box passes through before the next.
"""

from convdrop._backend.cpu.planner.igemm.forward import ChannelLanes
from convdrop._backend.cpu.planner.igemm.layouts import Block
from convdrop._backend.cpu.planner.problem import Problem
from convdrop._backend.cpu.planner.sizes import even_block, largest
from convdrop._backend.cpu.planner.tuning import Lanes
from convdrop._core.counts import ceil_div, round_up
from convdrop._native import igemm

# Tiles of every height divide this count. The width is chosen for it, so that all shapes share their panels.
_TYPICAL_POINTS = 2520


class PackedChannelLanes(ChannelLanes):
    name, kernel, streams = "igemm_packed", "igemm_packed", True

    @classmethod
    def fits(cls, problem: Problem) -> bool:
        return (
            problem.is_packed
            and problem.vector > 1
            and problem.output_strides.channel == problem.itemsize
            and problem.out_channels > 1
            and problem.tuning.forced_lanes in (None, Lanes.CHANNELS)
        )

    def cost(self) -> float:
        return self.cycles * self.tuning.packed_discount

    def can_store_in_place(self) -> bool:
        return True

    def suits_short_reduction(self) -> bool:
        return False

    def tile_height(self, width: int, points: int) -> int:
        most = self.problem.machine.tile_heights[width - 1]
        return most if width == 1 else min(most, igemm.MAX_WIDE_PACKED_POINTS)

    def estimate_arithmetic(self) -> tuple[int, float]:
        def typical_cycles(width: int) -> float:
            return self.step_cycles(width, _TYPICAL_POINTS) * self.width_penalty(width)

        width = min(range(1, min(self.columns, igemm.MAX_PACKED_WIDTH) + 1), key=typical_cycles)
        stores = self.tuning.store_cycles * self.points * self.columns
        return width, self.units * (self.step_cycles(width, self.points) * self.depth * self.unskipped + stores)

    def choose_depth(self, panel_row_bytes: int) -> int:
        reduction = self.problem.taps * self.problem.in_channels
        return ceil_div(reduction, ceil_div(reduction * panel_row_bytes, self.tuning.weight_block_bytes))

    def wants_prefetch(self, tile_height: int, slides: bool) -> bool:
        return False  # the kernel prefetches by itself

    def choose_block(self, workers: int) -> Block:
        problem, tuning, panel = self.problem, self.tuning, self.width * self.out_lanes
        tasks_each = min(tuning.most_tasks_per_worker, int(self.cycles / workers / tuning.packed_task_cycles))
        tasks = 1 if workers == 1 else workers * max(1, tasks_each)
        weights, pixel = self.weight_bytes(problem.out_channels), problem.in_channels * problem.itemsize

        def source_bytes(positions: int) -> int:
            return problem.window_entries(self.box_of(positions)) * pixel

        # Every box passes over all the weights, so large ones call for large boxes.
        space = max(tuning.window_bytes // 2, min(weights, tuning.weight_sharing_window_bytes))
        least = self.least_positions()
        if self.skips[-1] and problem.height.size > 1:
            # A column at the border is a class of its own, which needs enough rows to hide the FMA's latency.
            tall = problem.width.size * ceil_div(tuning.fma_latency * tuning.fmas_per_cycle, self.width)
            if source_bytes(tall) <= tuning.window_bytes:
                least, space = max(least, tall), max(space, source_bytes(tall))
        limit = min(problem.positions, space // igemm.POINT_BYTES)
        boxes = ceil_div(problem.positions, largest(limit, lambda count: source_bytes(count) <= space))
        fits_whole = weights <= tuning.weight_block_bytes
        most = problem.out_channels if fits_whole else tuning.weight_block_bytes // 2 // self.weight_bytes(1)
        if weights < problem.positions * (pixel + problem.out_channels * problem.itemsize):
            # Each worker takes its own positions, which the last layer has probably left in its L2.
            wanted = ceil_div(tasks, problem.groups * ceil_div(problem.out_channels, max(most, panel)))
            wanted = min(wanted, ceil_div(problem.positions, least))
            boxes = round_up(max(boxes, wanted), 1 if problem.groups > 1 else workers)
        box = self.box_of(ceil_div(problem.positions, boxes))
        most = min(most, ceil_div(problem.out_channels, ceil_div(tasks, problem.count_boxes(box) * problem.groups)))
        return Block(box, 1, problem.in_channels, even_block(problem.out_channels, most, panel))

    def weighs_classes(self) -> bool:
        return True

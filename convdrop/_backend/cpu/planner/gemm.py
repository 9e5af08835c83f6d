"""Convolutions with one tap as plain matrix products, on kernels/conv/gemm.h.

The lanes span the result's columns. Either factor may be the left one, whose elements are broadcast: a product of
two numbers does not depend on their order. So the weights of a planar layer are read where they lie.
"""

from math import inf
from typing import ClassVar, NamedTuple, TypedDict

from convdrop._backend.cpu.planner.plans import PREFERRED, KernelCall, Scratch, Strategy
from convdrop._backend.cpu.planner.problem import Problem
from convdrop._backend.cpu.planner.sizes import CACHE_LINE, even_block, spread, whole_lines
from convdrop._core.counts import ceil_div, round_up
from convdrop._native import gemm, igemm_weight_grad


class GemmShape(TypedDict):
    """The struct of pyx/kernels/conv/gemm_kernels.h."""

    depth: int
    left_row: int
    left_step: int
    right_step: int
    right_column: int
    out_row: int
    out_column: int
    slab: int
    strip_tiles: int
    panel_bytes: int
    slot_bytes: int
    height: int
    width: int
    right_access: int
    chunked: bool
    packs_left: bool
    shallow: bool
    prefetches: bool


class Repeat(TypedDict):
    """An axis along which the whole product is repeated, and the operands' strides along it."""

    count: int
    left: int
    right: int
    out: int


class Cut(TypedDict):
    """`size` rows or columns, in `blocks` that are as even as a `multiple` allows."""

    size: int
    blocks: int
    multiple: int


class GemmTiling(TypedDict):
    """The struct of pyx/conv/gemm/gemm.pyx."""

    shape: GemmShape
    samples: Repeat
    groups: Repeat
    rows: Cut
    columns: Cut
    panels_bytes: int
    left_bytes: int
    sums_bytes: int
    swaps: bool


class Factor(NamedTuple):
    """One operand, and the axis of the result that it spans. All but `size` are strides."""

    size: int
    along: int
    step: int
    group: int
    sample: int
    out: int


class Matrices(NamedTuple):
    """A problem as one product for each group of each sample."""

    source: Factor
    other: Factor  # the weight, or the output's gradient
    depth: int
    samples: int
    out_group: int
    out_sample: int
    chunked: bool


class Arrangement:
    """One choice of the left factor, with the tile, the slab and the packing that suit it."""

    def __init__(self, problem: Problem, matrices: Matrices, swaps: bool) -> None:
        self.problem, self.matrices, self.swaps, self.tuning = problem, matrices, swaps, problem.tuning
        tuning, itemsize, heights = self.tuning, problem.itemsize, problem.machine.tile_heights
        self.left, self.right = left, right = (matrices.other, matrices.source) if swaps else matrices[:2]
        self.units, self.depth = matrices.samples * problem.groups, matrices.depth
        self.has_dense_columns = right.along == itemsize or right.size == 1
        self.stores_vectors = right.out == itemsize or right.size == 1

        self.has_chunks = matrices.chunked and self.depth > igemm_weight_grad.CHUNK
        self.access = gemm.PACK_RIGHT
        if self.has_dense_columns and left.size <= tuning.gemm_unpacked_rows:
            self.access = gemm.RIGHT_IN_PLACE
        elif right.step == itemsize and left.size <= gemm.MAX_TRANSPOSING_HEIGHT and not self.has_chunks:
            self.access = gemm.TRANSPOSE_IN_PLACE
        tall = min(left.size, gemm.MAX_HEIGHT)
        self.width = max(width for width in range(1, gemm.MAX_WIDTH + 1) if heights[width - 1] >= tall)
        if self.access == gemm.TRANSPOSE_IN_PLACE:
            self.width = gemm.TRANSPOSING_WIDTH
        self.height, self.panel = min(tall, heights[self.width - 1]), self.width * problem.vector

        self.is_shallow = self.depth <= tuning.gemm_shallow_depth
        lies_apart = left.along == itemsize and abs(left.step) >= tuning.gemm_packed_left_step_bytes
        self.packs_left = lies_apart and right.size > self.panel and not self.is_shallow
        self.slab = self.choose_slab()
        self.cycles = self.units * self.block_cycles(left.size, right.size, 1)

    def beats_igemm(self) -> bool:
        problem, tuning, left, right = self.problem, self.tuning, self.left, self.right
        has_dense_axes = all(problem.itemsize in (each.along, each.step) or each.size == 1 for each in (left, right))
        if not has_dense_axes or right.size < problem.vector:
            return False
        if self.matrices.samples > 1 and problem.width.size < tuning.gemm_least_plane:
            return False
        if self.has_chunks:
            share = self.units * right.size / problem.machine.workers_for(self.cycles, tuning.cycles_per_worker)
            if share * left.size < tuning.gemm_least_sums and share < tuning.gemm_least_columns:
                return False
        # With more registers, only a right factor that is read once has been given to this kernel: none has been timed.
        return problem.machine.has_few_registers or self.access != gemm.PACK_RIGHT

    def choose_slab(self) -> int:
        tuning, depth = self.tuning, self.depth
        if self.access == gemm.TRANSPOSE_IN_PLACE:
            return depth
        most = tuning.gemm_slab
        if self.packs_left:
            most = tuning.gemm_packed_left_slab // (2 if self.has_chunks else 1)
        if self.access == gemm.RIGHT_IN_PLACE and abs(self.right.step) >= tuning.gemm_streamed_row_bytes:
            most = tuning.gemm_streamed_slab
        if self.has_chunks:
            depth = igemm_weight_grad.CHUNK
        return even_block(depth, most, min(most, CACHE_LINE // self.problem.itemsize))

    def step_cycles(self, height: float, width: int) -> float:
        tuning = self.tuning
        return max(
            height * width / tuning.fmas_per_cycle, (height + width) / tuning.loads_per_cycle, tuning.fma_latency
        )

    def block_cycles(self, rows: float, columns: float, packed_share: float) -> float:
        """`packed_share` of the blocks pack their part of the right factor. The others find it packed."""
        problem, tuning, right = self.problem, self.tuning, self.right
        tiles = ceil_div(round(rows), self.height)
        panels, whole = columns / self.panel, self.step_cycles(rows / tiles, self.width)
        step = tiles * panels * whole
        if rest := right.size % self.panel:
            last = self.step_cycles(rows / tiles, ceil_div(rest, problem.vector))
            step += tiles * (last - rest / self.panel * whole) * columns / right.size
        has_dense_steps = self.left.step == problem.itemsize
        reads = rows * (tuning.gemm_left_read_cycles if has_dense_steps else tuning.gemm_left_pack_cycles)
        if self.access == gemm.PACK_RIGHT:
            each = tuning.gemm_transpose_cycles if right.step == problem.itemsize else tuning.scalar_gather_cycles
            reads += packed_share * columns * (tuning.gemm_copy_cycles if self.has_dense_columns else each)
        step += reads * (tuning.gemm_deep_read_penalty if self.has_chunks else 1)
        store = tuning.store_cycles / problem.vector if self.stores_vectors else tuning.gemm_scatter_cycles
        return self.depth * step + rows * columns * store + tuning.gemm_block_cycles

    def slots(self) -> int:
        """The sets of partial sums that a block holds at a time."""
        if self.slab == self.depth:
            return 0
        return ceil_div(self.depth, igemm_weight_grad.CHUNK).bit_length() if self.matrices.chunked else 1

    def choose_blocks(self, workers: int) -> tuple[int, int]:
        """How many ranges of rows and of columns let the last worker finish soonest."""
        problem, tuning, rows, columns = self.problem, self.tuning, self.left.size, self.right.size
        tiles, panels = ceil_div(rows, self.height), ceil_div(columns, self.panel)
        held_steps = 1 if self.access == gemm.TRANSPOSE_IN_PLACE else self.slab
        widest = min(tuning.gemm_right_bytes // (held_steps * problem.itemsize), tuning.gemm_most_columns)
        fewest = ceil_div(panels, max(1, widest // self.panel))
        # Beyond the fewest blocks, only counts that could even out the workers' shares are worth a look.
        counts = {*range(fewest, fewest + min(workers, 4)), *[fewest << power for power in range(workers.bit_length())]}
        if problem.machine.has_many_threads:
            counts.update([max(fewest, ceil_div(panels, each)) for each in range(1, 5)])
        best, soonest = (1, 1), inf
        for column_blocks in sorted({min(panels, count) for count in (*counts, round_up(fewest, workers))}):
            wide = min(columns, ceil_div(panels, column_blocks) * self.panel)
            tallest = tuning.gemm_sums_bytes // (wide * problem.itemsize) if self.slots() else tiles * self.height
            least = ceil_div(tiles, max(1, tallest // self.height))
            wanted = [ceil_div(workers << power, self.units * column_blocks) for power in range(4)]
            row_counts = {min(tiles, max(least, count)) for count in (1, *wanted, round_up(least, workers))}
            for row_blocks in sorted(row_counts):
                tasks = self.units * row_blocks * column_blocks
                share = 1 if self.slots() else min(1, (self.units * column_blocks + workers - 1) / tasks)
                mean = self.block_cycles(rows / row_blocks, columns / column_blocks, share)
                longest = mean * wide * column_blocks / columns * ceil_div(tiles, row_blocks) * row_blocks / tiles
                # With few tasks each, a worker's long and short ones do not even out.
                rounds = ceil_div(tasks, workers) * (longest if problem.machine.has_many_threads else mean)
                time = max(rounds, longest) + (workers > 1) * tuning.gemm_late_share * longest
                if time < soonest:
                    best, soonest = (row_blocks, column_blocks), time
        return best

    def plan(self) -> KernelCall:
        problem, tuning, matrices, left, right = self.problem, self.tuning, self.matrices, self.left, self.right
        workers = problem.machine.workers_for(self.cycles, tuning.cycles_per_worker)
        row_blocks, column_blocks = self.choose_blocks(workers)
        rows = min(left.size, ceil_div(ceil_div(left.size, self.height), row_blocks) * self.height)
        panels = ceil_div(ceil_div(right.size, self.panel), column_blocks)
        row_bytes, is_packed = self.panel * problem.itemsize, self.access == gemm.PACK_RIGHT
        factor_bytes = self.units * self.depth * (left.size + right.size) * problem.itemsize
        shape: GemmShape = {
            "depth": self.depth,
            "left_row": left.along,
            "left_step": left.step,
            "right_step": right.step,
            "right_column": problem.itemsize if self.has_dense_columns else right.along,
            "out_row": left.out,
            "out_column": problem.itemsize if self.stores_vectors else right.out,
            "slab": self.slab,
            "strip_tiles": tuning.gemm_strip_tiles if left.along == problem.itemsize else 1,
            "panel_bytes": spread(whole_lines(self.slab * row_bytes)),
            "slot_bytes": whole_lines(rows * panels * row_bytes),
            "height": self.height,
            "width": self.width,
            "right_access": self.access,
            "chunked": matrices.chunked,
            "packs_left": self.packs_left,
            "shallow": self.is_shallow and self.slab == self.depth and self.stores_vectors,
            "prefetches": is_packed and factor_bytes > tuning.gemm_cached_bytes,
        }
        tiling: GemmTiling = {
            "shape": shape,
            "samples": Repeat(count=matrices.samples, left=left.sample, right=right.sample, out=matrices.out_sample),
            "groups": Repeat(count=problem.groups, left=left.group, right=right.group, out=matrices.out_group),
            "rows": Cut(size=left.size, blocks=row_blocks, multiple=self.height),
            "columns": Cut(size=right.size, blocks=column_blocks, multiple=self.panel),
            "panels_bytes": shape["panel_bytes"] * (panels if is_packed else right.size % self.panel > 0),
            "left_bytes": self.packs_left * whole_lines(self.slab * gemm.MAX_HEIGHT * problem.itemsize),
            "sums_bytes": self.slots() * shape["slot_bytes"],
            "swaps": self.swaps,
        }
        own = tiling["panels_bytes"] + tiling["left_bytes"] + tiling["sums_bytes"] + whole_lines(panels * row_bytes)
        traits = {
            "source on the right" if self.swaps else "source on the left": True,
            "packs left": self.packs_left,
            "packs right": is_packed,
            "transposes right": self.access == gemm.TRANSPOSE_IN_PLACE,
            "prefetches": shape["prefetches"],
        }
        return KernelCall(
            kernel="gemm",
            tiles={
                "registers": (self.height, self.width),
                "block": (rows, min(right.size, panels * self.panel), self.slab),
            },
            traits=tuple([trait for trait, holds in traits.items() if holds]),
            scratch=Scratch(0, gemm.HEADER_BYTES + own, min(workers, self.units * row_blocks * column_blocks)),
            problem=problem,
            tiling=tiling,
            runner=gemm.Runner,
        )


class Gemm(Strategy):
    """The forward pass and the input gradient."""

    name: ClassVar[str] = "gemm"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        choices = [Arrangement(problem, self.matrices(problem), swaps) for swaps in (False, True)]
        self.arrangement = min(choices, key=lambda each: each.cycles)

    @staticmethod
    def matrices(problem: Problem) -> Matrices:
        source, weight, out = problem.source_strides, problem.weight_strides, problem.output_strides
        return Matrices(
            Factor(problem.width.size, source.column, source.channel, source.group, source.row, out.column),
            Factor(problem.out_channels, weight.out_channel, weight.in_channel, weight.group, 0, out.channel),
            depth=problem.in_channels,
            samples=problem.height.size,
            out_group=out.group,
            out_sample=out.row,
            chunked=False,
        )

    @classmethod
    def fits(cls, problem: Problem) -> bool:
        return (
            problem.vector > 1
            and problem.tuning.forced_gemm is not False
            and not problem.is_packed
            and problem.tuning.forced_lanes is None
            and all(axis.pointwise for axis in problem.axes)
            and problem.positions == problem.height.size * problem.width.size
        )

    def cost(self) -> float:
        return PREFERRED if self.problem.tuning.forced_gemm or self.arrangement.beats_igemm() else inf

    def plan(self) -> tuple[KernelCall, ...]:
        return (self.arrangement.plan(),)


class GemmWeightGrad(Gemm):
    """The positions are the reduction, so they must lie along one axis."""

    name = "gemm_weight_grad"

    @staticmethod
    def matrices(problem: Problem) -> Matrices:
        source, gradient, out = problem.source_strides, problem.output_strides, problem.weight_strides
        return Matrices(
            Factor(problem.in_channels, source.channel, source.column, source.group, 0, out.in_channel),
            Factor(problem.out_channels, gradient.channel, gradient.column, gradient.group, 0, out.out_channel),
            depth=problem.positions,
            samples=1,
            out_group=out.group,
            out_sample=0,
            chunked=True,
        )

    @classmethod
    def fits(cls, problem: Problem) -> bool:
        return super().fits(problem) and problem.positions == problem.width.size

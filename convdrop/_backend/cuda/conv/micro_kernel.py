"""The tile shapes of gpu/conv/micro_kernel.cu, and the choice among them. No choice changes a bit."""

from collections.abc import Sequence
from typing import NamedTuple

from convdrop._core.counts import ceil_div, round_up

# The cost model, in issued instructions. An FMA is 1.
_SHARED_LOAD, _GLOBAL_LOAD = 1.5, 8
_SETUP, _STORE = 300, 10  # for each thread, and for each of its sums
_SCHEDULERS = 4  # in a multiprocessor
_FEWEST_WARPS = 1.5  # for a scheduler: a warp that is alone there cannot hide its own waits


class BlockTile(NamedTuple):
    """The fields are the parameters of the C++ template."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}"

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.thread_rows * self.thread_columns)

    def cycles(self, blocks: int, depth: int, multiprocessors: int) -> float:
        """An estimate from instruction counts."""
        products = self.thread_rows * self.thread_columns
        shared_loads, global_loads = self.thread_rows + self.thread_columns, (self.rows + self.columns) / self.threads
        step = products + _SHARED_LOAD * shared_loads + _GLOBAL_LOAD * global_loads
        warps = ceil_div(blocks, multiprocessors) * self.threads // 32
        instructions = round_up(depth, self.depth) * step + _SETUP + _STORE * products
        return instructions * max(warps / _SCHEDULERS, _FEWEST_WARPS)


# By the dtype's size.
TILES = {
    4: (
        BlockTile(128, 64, 16, 8, 8),
        BlockTile(64, 64, 16, 8, 4),
        BlockTile(128, 32, 16, 8, 4),
        BlockTile(32, 32, 32, 4, 4),
    ),
    8: (BlockTile(64, 64, 8, 8, 4), BlockTile(32, 32, 16, 4, 4)),
}

# For a forward pass or input gradient with few outputs, whose chains may not be split.
THIN_TILES = {4: (BlockTile(16, 16, 64, 2, 2), BlockTile(16, 8, 64, 2, 2)), 8: (BlockTile(16, 8, 32, 2, 2),)}

LARGEST_COORDINATE = 2**30  # tiles hold coordinates in 32 bits: see kNowhere
NARROW_OUT_CHANNELS = 8  # a group with no more would leave most of a tile empty


def choose_tile(
    tiles: Sequence[BlockTile],
    rows: int,
    columns: int,
    depth: int,
    products: int,
    multiprocessors: int,
    forced: str | None,
) -> BlockTile:
    """For `products` matrices of `rows` by `columns`."""

    def cost(tile: BlockTile) -> tuple[bool, float]:
        blocks = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * products
        return tile.name != forced, tile.cycles(blocks, depth, multiprocessors)

    return min(tiles, key=cost)

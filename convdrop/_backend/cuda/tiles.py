"""The tile shapes of gpu/tile.cu, and the choice among them. No choice changes a bit."""

from typing import NamedTuple


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


class Tile(NamedTuple):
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
        """An estimate from instruction counts, for a multiprocessor that issues to four warps at a time."""
        products = self.thread_rows * self.thread_columns
        shared_loads, global_loads = self.thread_rows + self.thread_columns, (self.rows + self.columns) / self.threads
        step = products + 1.5 * shared_loads + 8 * global_loads
        warps = ceil_div(blocks, multiprocessors) * self.threads // 32
        # A warp that is alone in its scheduler cannot hide its own waits.
        return (round_up(depth, self.depth) * step + 300 + 10 * products) * max(warps / 4, 1.5)


TILES = {
    4: (Tile(128, 64, 8, 8, 8), Tile(64, 64, 16, 8, 4), Tile(128, 32, 16, 8, 4), Tile(32, 32, 32, 4, 4)),
    8: (Tile(64, 64, 8, 8, 4), Tile(32, 32, 16, 4, 4)),
}

LARGEST_COORDINATE = 2**30  # see kNowhere


class Budget(NamedTuple):
    """Tests shrink the limits and force each kernel, so that quick cases cross every edge."""

    grid: int = 2**31 - 1  # blocks in one launch
    workspace: int = 128 << 20  # bytes of a weight gradient's partial sums
    kernel: str | None = None  # a tile's name, "direct" or "depthwise", wherever it can run


def choose_tile(
    itemsize: int, rows: int, columns: int, depth: int, products: int, multiprocessors: int, forced: str | None
) -> Tile:
    """For `products` matrices of `rows` by `columns`."""

    def cost(tile: Tile) -> tuple[bool, float]:
        blocks = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * products
        return tile.name != forced, tile.cycles(blocks, depth, multiprocessors)

    return min(TILES[itemsize], key=cost)

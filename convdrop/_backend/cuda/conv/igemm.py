"""Plans gpu/conv/igemm.cu."""

from math import prod

from convdrop._backend.cuda.common.strided import divisors
from convdrop._backend.cuda.conv.micro_kernel import LARGEST_COORDINATE, THIN_TILES, TILES, choose_tile
from convdrop._backend.cuda.conv.panels import WeightPacking
from convdrop._backend.cuda.conv.window import GatherWindow
from convdrop._backend.cuda.launch import Launch, words
from convdrop._core.counts import ceil_div


def fits(window: GatherWindow, packing: WeightPacking) -> bool:
    sides = packing.taps * packing.channels, packing.pitch
    return window.fits_a_tile and max(sides) < LARGEST_COORDINATE


def plan(
    window: GatherWindow, packing: WeightPacking, itemsize: int, aligned: bool, multiprocessors: int, forced: str | None
) -> Launch:
    depth, products = packing.channels * prod(axis.most_taps for axis in window.axes), window.groups * window.phases
    tiles = TILES[itemsize] + THIN_TILES[itemsize]
    tile = choose_tile(tiles, window.points, window.out_channels, depth, products, multiprocessors, forced)
    columns = ceil_div(window.out_channels, tile.columns)
    blocks = ceil_div(window.points, tile.rows) * columns * products
    fixed = words(*packing.fields(), *divisors(columns), window.load_order(aligned))
    return Launch("conv/igemm", f"product_{tile.name}", blocks, tile.threads, fixed)

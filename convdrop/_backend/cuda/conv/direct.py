"""Plans gpu/conv/direct.cu."""

from convdrop._backend.cuda.common.strided import divisors
from convdrop._backend.cuda.conv.panels import WeightPacking
from convdrop._backend.cuda.conv.window import GatherWindow
from convdrop._backend.cuda.launch import Launch, over_threads
from convdrop._core.counts import ceil_div, round_up


def plan(window: GatherWindow, packing: WeightPacking) -> Launch:
    quads = ceil_div(window.out_channels, 4)
    threads = round_up(window.points, 32) * quads * window.groups * window.phases
    return over_threads("conv/direct", "product_direct", threads, *packing.fields(), *divisors(quads), 0)

"""Plans gpu/conv/panels.cu, which packs the weights."""

from math import prod

from convdrop._backend.cuda.common.strided import divisors
from convdrop._backend.cuda.conv.window import GatherWindow
from convdrop._backend.cuda.launch import Fields, Launch, over_threads
from convdrop._core.counts import round_up


class WeightPacking:
    """The `WeightPacking` of gpu/conv/panels.cu."""

    def __init__(self, window: GatherWindow) -> None:
        self.window, self.taps = window, prod(axis.kernel for axis in window.axes)
        self.channels, self.pitch = round_up(window.channels, 4), round_up(window.out_channels, 8)
        self.elements = window.groups * self.taps * self.channels * self.pitch
        # For one weight, equal keys mean equal packed bytes.
        self.key = (
            window.groups,
            window.channels,
            window.out_channels,
            window.weight,
            tuple([(each.kernel, each.tap_period) for each in window.axes if each.kernel > 1]),
        )

    def fields(self) -> Fields:
        """With the window's in front, as packing and the products take them."""
        return *self.window.fields(), self.taps, self.pitch, *divisors(self.channels)

    def plan(self, module: str) -> Launch:
        """Each product's module includes the kernel, so that packing needs no run of nvcc of its own."""
        return over_threads(module, "pack_weights", self.elements // 4, *self.fields(), *divisors(self.pitch // 8))

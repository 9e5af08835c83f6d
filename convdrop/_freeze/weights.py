"""Keeps one copy of each large weight in memory, and not two.

Programs read packed weights, and only the model itself, when it is traced at a new shape, reads the plain ones. In
between, their pages go back to the system. Packing is a permutation, so they can be filled again, at the same address.
"""

from collections.abc import Sequence

import numpy as np

from convdrop._backend import discard
from convdrop._core.dtypes import uint8
from convdrop._freeze.memory import overlaps, raw
from convdrop._program.constants import Constants, new_constant
from convdrop._program.graph import Graph, Slot

# A smaller weight would free few whole pages.
_SMALLEST = 64 << 10


class Weights:
    """`memories` are the owner, address and size of each private tensor. Any call may be cut short, and repeated."""

    def __init__(self, constants: Constants, memories: Sequence[tuple[object, int, int]]) -> None:
        self._constants = constants
        for memory in memories:
            constants.adopt(*memory)
        spans = list({(address, size) for _, address, size in memories})
        groups = overlaps([address for address, _ in spans], [((size,), (1,), uint8) for _, size in spans])
        alone = [spans[first] for (first, *others), _, size in groups if not others and size >= _SMALLEST]
        slots = [constants.adopted(address, address + size) for address, size in alone]
        # The weights that no program reads where they lie, each with a packed copy once it has one.
        self._spare: dict[Slot, Slot | None] = dict.fromkeys(filter(None, slots))
        self._released: dict[Slot, Slot] = {}

    def note_reads(self, graph: Graph) -> None:
        """Keeps the plain weights that the graph reads. It comes before the graph's program runs, and `release`."""
        slots = {view.slot for node in graph.nodes for view in node.reads}
        for slot in slots:
            self._spare.pop(slot, None)
        for packed in slots.intersection(self._constants.packings):
            weight = self._constants.packings[packed].weight.slot
            # A copy that only older programs use must not outlive them.
            if weight in self._spare and self._spare[weight] not in slots and self._unpacks_to(packed, weight):
                self._spare[weight] = packed

    def release_source_of(self, packed: Slot) -> None:
        """It does not wait for `release`, so that the plain and the packed ones are never all held together."""
        packing = self._constants.packings.get(packed)
        weight = packing.weight.slot if packing else None
        if weight and weight in self._spare and (self._spare[weight] is packed or self._unpacks_to(packed, weight)):
            self._spare[weight] = packed
            self._release(weight, packed)

    def _unpack(self, packed: Slot, address: int) -> None:
        weight, unpack = self._constants.packings[packed]
        unpack(packed.address, address + weight.offset)

    def _unpacks_to(self, packed: Slot, weight: Slot) -> bool:
        """It does not if it holds only a part of the weight, or if its kernel has no way to unpack."""
        trial = new_constant(weight.size)
        found, expected = (np.frombuffer(raw(each.address, each.size), np.uint8) for each in (trial, weight))
        np.invert(expected, out=found)
        self._unpack(packed, trial.address)
        return not np.bitwise_xor(found, expected, out=found).max()

    def release(self) -> None:
        for weight, packed in self._spare.items():
            if packed:
                self._release(weight, packed)

    def _release(self, weight: Slot, packed: Slot) -> None:
        if weight not in self._released:
            self._released[weight] = packed
            discard(weight.address, weight.size)

    def restore(self) -> None:
        for weight, packed in list(self._released.items()):
            self._unpack(packed, weight.address)
            del self._released[weight]

    def restore_for_good(self) -> None:
        self._spare.clear()
        self.restore()

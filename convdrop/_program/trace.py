"""Watches a function as it really runs, and keeps the primitives that depend on its inputs.

Everything else has by then been computed, by the same kernels as in any other call, and becomes a constant. Memory is
known by its address, since the same bytes may come by way of several arrays, or of another library.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

from convdrop._backend import HOST, Primitive
from convdrop._backend.protocol import Backend, Operand
from convdrop._core import layout
from convdrop._core.dtypes import uint8
from convdrop._program.constants import Constants
from convdrop._program.graph import Graph, Node, Slot, View, as_bytes, copy_node, reads_and_writes, with_operands


class _Region:
    """An input, or an allocation that the trace has seen."""

    __slots__ = ("fills", "is_variable", "owner", "slot", "start")

    def __init__(self, owner: Callable[[], object], start: int, size: int, is_variable: bool) -> None:
        self.owner, self.start, self.slot, self.is_variable = owner, start, Slot(size), is_variable
        # While it is constant, the fills that gave it its values. None if only a copy of its bytes can repeat those.
        self.fills: list[Node] | None = []

    def view(self, operand: Operand) -> View:
        return View(self.slot, operand.address - self.start, operand.shape, operand.strides, operand.dtype)


def address_range(operand: Operand) -> tuple[int, int]:
    """That of its lowest byte, and one past that of its highest."""
    low, high = layout.extent(operand.shape, operand.strides)
    return operand.address + low * operand.dtype.itemsize, operand.address + high * operand.dtype.itemsize


def _fills_its_slot(view: View) -> bool:
    return view.size * view.dtype.itemsize >= view.slot.size and not layout.may_overlap(view.shape, view.strides)


class Observer:
    """All that the library may ask of what `Tracing` makes active. This one ignores what it is told."""

    # Whether a pass will choose the graph's layouts. A primitive that suits only the present ones would pin them.
    chooses_layouts = False
    # Whether its program draws random numbers afresh on each run.
    keeps_draws = False

    def allocated(self, owner: object, address: int, size: int) -> None:
        """The memory is uninitialised, and lasts as long as `owner`."""

    def note_escape(self, operand: Operand, how: str) -> None:
        """Code that the observer cannot see may now read the operand, or write to it."""

    def record(self, primitive: Primitive[...], arguments: Sequence[Any]) -> None:
        """Comes before the primitive runs, unless it only writes to new memory."""


class Trace(Observer):
    """`refuse` is told why the graph would be wrong for other inputs. If it returns, the graph must not be used."""

    def __init__(self, constants: Constants, refuse: Callable[[str], None], backend: Backend = HOST) -> None:
        self.graph, self.refuse, self._constants = Graph(backend=backend), refuse, constants
        self._starts: list[int] = []
        self._regions: list[_Region] = []

    def add_input(self, operand: Operand) -> bool:
        """False if its bytes may be among another input's. The caller keeps it alive."""
        low, high = address_range(operand)
        region = _Region(lambda: self, low, high - low, True)
        self.graph.inputs.append(region.view(operand))
        return not self._insert(region)

    def allocated(self, owner: object, address: int, size: int) -> None:
        self._insert(_Region(ref(owner), address, size, False))

    def _insert(self, region: _Region) -> bool:
        """Whether it took the place of another."""
        if not region.slot.size:
            return False
        first = bisect_right(self._starts, region.start)
        if first and self._starts[first - 1] + self._regions[first - 1].slot.size > region.start:
            first -= 1
        end = bisect_left(self._starts, region.start + region.slot.size)
        self._starts[first:end], self._regions[first:end] = [region.start], [region]
        return first < end

    def _region_of(self, operand: Operand) -> _Region | None:
        """Memory that overlaps an input without lying inside it, such as the rest of a sliced tensor, is refused."""
        low, high = address_range(operand)
        for at in range(bisect_left(self._starts, high) - 1, -1, -1):
            region = self._regions[at]
            if low == high or region.start + region.slot.size <= low:
                break
            if region.owner() is None:
                continue
            if region.start <= low and high <= region.start + region.slot.size:
                return region
            if region.is_variable:
                self.refuse("it reaches memory beside an input")
        return None

    def is_variable(self, operand: Operand) -> bool:
        """Whether its values may depend on an input's."""
        region = self._region_of(operand)
        return region is not None and region.is_variable

    def note_escape(self, operand: Operand, how: str) -> None:
        region = self._region_of(operand)
        if region is not None:
            region.fills = None
            if region.is_variable:
                self.refuse(f"{how} reads values that depend on the input")

    def record(self, primitive: Primitive[...], arguments: Sequence[Any]) -> None:
        if primitive.random:
            self.refuse(f"{primitive.name} draws random numbers")
        reads, writes = reads_and_writes(primitive, arguments)
        targets = [self._region_of(each) for each in writes]
        if not any(map(self.is_variable, [*reads, *writes])):
            self._note_constant(primitive, arguments, writes, targets, is_fill=not reads)
            return
        if primitive.name == "gather" and not self._is_read_in_place(reads[0]):
            # Its offsets lead out of the view, so a copy of that would not do.
            self.refuse("it indexes a constant by values that depend on the input")
        for operand, region in zip(writes, targets, strict=True):
            if region is None and 0 not in operand.shape:
                self.refuse(
                    f"{primitive.name} writes values that depend on the input to a tensor that outlives the call"
                )
            elif region is not None and not region.is_variable:
                is_read = any(self._region_of(each) is region for each in reads)
                self._make_variable(region, keeps_values=is_read or not _fills_its_slot(region.view(operand)))
        self.graph.nodes.append(Node(primitive, *with_operands(arguments, self.view_of)))

    def _is_read_in_place(self, operand: Operand) -> bool:
        return self.is_variable(operand) or self._constants.adopted(*address_range(operand)) is not None

    def _note_constant(
        self,
        primitive: Primitive[...],
        arguments: Sequence[Any],
        writes: Sequence[Operand],
        targets: Sequence[_Region | None],
        is_fill: bool,
    ) -> None:
        for operand, region in zip(writes, targets, strict=True):
            if region is None:
                if self._constants.adopted(*address_range(operand)):
                    self.refuse(f"{primitive.name} changes the model's state")
            elif is_fill and len(writes) == 1 and region.fills is not None:
                region.fills.append(Node(primitive, *with_operands(arguments, region.view)))
            else:
                region.fills = None

    def _make_variable(self, region: _Region, keeps_values: bool) -> None:
        if keeps_values and region.fills is None:
            before = self._constants.copy_of(region.start, region.start + region.slot.size, self.graph.backend)
            self.graph.nodes.append(copy_node(as_bytes(region.slot), as_bytes(before)))
        elif keeps_values:
            self.graph.nodes += region.fills or ()
        region.is_variable = True

    def view_of(self, operand: Operand) -> View:
        region, (low, high) = self._region_of(operand), address_range(operand)
        if region is not None and region.is_variable:
            return region.view(operand)
        slot = self._constants.adopted(low, high)
        start = low if slot is None else slot.address
        slot = slot or self._constants.copy_of(low, high, self.graph.backend)
        return View(slot, operand.address - start, operand.shape, operand.strides, operand.dtype)

    def add_output(self, operand: Operand) -> None:
        """One that is constant is copied on each run, since a result belongs to its caller."""
        region = self._region_of(operand)
        if region is not None and not region.is_variable:
            self._make_variable(region, keeps_values=True)
        view = self.view_of(operand)
        if view.is_constant:
            low, high = view.byte_range()
            slot, source = Slot(high - low), View(view.slot, low, (high - low,), (1,), uint8)
            if slot.size:
                self.graph.nodes.append(copy_node(as_bytes(slot), source))
            view = view._replace(slot=slot, offset=view.offset - low)
        self.graph.outputs.append(view)

"""A model's program for one key, with what turns tensors into its operands and those into results."""

import sys
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, cast

from convdrop._backend import HOST
from convdrop._core.layout import may_overlap
from convdrop._freeze import nested
from convdrop._freeze.library import Library
from convdrop._freeze.memory import Layout, Overlap, byte_extent, is_empty
from convdrop._freeze.reports.summary import Summary, summary_of
from convdrop._program.build import Executable, build
from convdrop._program.graph import Graph

# The Python objects around a step.
_NODE_BYTES = 2048


class Returned(NamedTuple):
    """A tensor among the results."""

    layout: Layout
    input: int | None  # the input that it is


class _Result(NamedTuple):
    """It lies `offset` bytes from one of the inputs and allocations, or is that very tensor if `layout` is None."""

    base: int
    offset: int
    layout: Layout | None


def _shift(group: Overlap) -> int:
    """From a group's first member to its operand: that tensor, or else all the bytes of the group."""
    return -group.offsets[0] if len(group.members) > 1 else 0


class Prepared:
    """A Program that takes and gives tensors.

    The graph has an input for each group of overlapping tensors, and an output for each result that is neither empty
    nor an input.
    """

    def __init__(
        self,
        library: Library,
        graph: Graph,
        inputs: Sequence[Layout],
        groups: Sequence[Overlap],
        structure: nested.Structure,
        returned: Sequence[Returned],
        inexact: Sequence[str],
    ) -> None:
        executable = build(graph)
        self.inputs, self.inexact, self.program = inputs, inexact, executable.program
        self.backend = graph.backend
        self.graph: Graph | None = graph
        self._summaries: list[Summary] = []
        self.written = [at for place in executable.written for at in groups[place].members]
        self.constants = {view.slot for node in graph.nodes for view in node.reads if view.is_constant}
        self.own_bytes = sys.getsizeof(self.program) + _NODE_BYTES * len(graph.nodes)
        self._library, self._structure = library, structure
        self._operands = [(group.members[0], _shift(group)) for group in groups]
        self._count = len(groups) + len(executable.allocations)
        self._allocations, self._results = self._place_results(executable, groups, returned)

    def _place_results(
        self, executable: Executable, groups: Sequence[Overlap], returned: Sequence[Returned]
    ) -> tuple[list[Layout], list[_Result]]:
        """The tensors that each call allocates, of which the empty ones come last, and where each result lies."""
        allocations: dict[int, Layout] = {}
        empties: list[Layout] = []
        results: list[_Result] = []
        places, placed = [place for place, _ in executable.results], iter(executable.results)
        for layout, same in returned:
            if same is not None:
                results.append(_Result(same, 0, None))
                continue
            if is_empty(layout):
                empties.append(layout)
                results.append(_Result(len(self.inputs) + len(executable.allocations) + len(empties) - 1, 0, None))
                continue
            place, view = next(placed)
            if place < len(groups):
                results.append(self._within(groups[place], view.offset, layout))
                continue
            at, (shape, strides, dtype) = place - len(groups), layout
            size = executable.allocations[at]
            fills_it = not view.offset and prod(shape) * dtype.itemsize == size and not may_overlap(shape, strides)
            is_whole = fills_it and places.count(place) == 1
            allocations[at] = layout if is_whole else ((-(-size // dtype.itemsize),), (1,), dtype)
            results.append(_Result(len(self.inputs) + at, view.offset, None if is_whole else layout))
        return [*[allocations[at] for at in range(len(allocations))], *empties], results

    def summaries(self) -> list[Summary]:
        graph = self.graph
        if graph is None:
            return self._summaries
        summaries = list(map(summary_of, graph.nodes))
        if self.backend is HOST:
            return summaries
        pairs = zip(summaries, cast(Any, self.program).kernels, strict=True)
        return [summary._replace(kernel=", ".join(kernels)) for summary, kernels in pairs]

    def drop_graph(self) -> None:
        """Keeps only what the reports need of it."""
        self._summaries = self.summaries()
        self.graph = None

    def _within(self, group: Overlap, offset: int, layout: Layout) -> _Result:
        """A view of an input. Members of a group may have storages of their own, so one that holds it is chosen."""
        low, high = byte_extent(layout)
        choices = [
            _Result(at, offset + _shift(group) + group.offsets[0] - start, layout)
            for at, start in zip(group.members, group.offsets, strict=True)
        ]

        def holds(choice: _Result) -> bool:
            first, end = byte_extent(self.inputs[choice.base])
            return first <= choice.offset + low and choice.offset + high <= end

        return max(choices, key=holds)

    def operands(self, tensors: Sequence[Any], addresses: Sequence[int]) -> tuple[list[Any], list[int]]:
        """The inputs followed by new memory for the results, and the program's operands in those."""
        library = self._library
        for at in self.written:
            library.note_write(tensors[at])
        new = [library.empty(layout, self.backend) for layout in self._allocations]
        operands = [addresses[at] + shift for at, shift in self._operands] + [library.address(each) for each in new]
        return [*tensors, *new], operands[: self._count]

    def results(self, bases: Sequence[Any]) -> list[Any]:
        view = self._library.view
        return [
            bases[at] if layout is None else view(bases[at], offset, layout) for at, offset, layout in self._results
        ]

    def run(self, tensors: Sequence[Any], addresses: Sequence[int]) -> list[Any]:
        bases, operands = self.operands(tensors, addresses)
        self.program(*operands)
        return self.results(bases)

    def nested(self, results: Sequence[Any]) -> Any:
        return nested.rebuilt(self._structure, results)

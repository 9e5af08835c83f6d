"""From a graph to a Program."""

import sys
from typing import NamedTuple

from convdrop._backend import ABSOLUTE, ARENA, Program
from convdrop._program import arena
from convdrop._program.graph import Graph, Slot, View, operands_in


class Result(NamedTuple):
    """`view` lies in the program's operand at `place`, with an offset from that operand's address."""

    place: int
    view: View


class Executable(NamedTuple):
    """The program's operands are the address of each input's first element, then that of each new allocation."""

    program: Program
    allocations: list[int]
    results: list[Result]
    written: list[int]  # the inputs that it changes
    held_bytes: int  # its steps and constants


def build(graph: Graph) -> Executable:
    bases = {view.slot: (place, -view.offset) for place, view in enumerate(graph.inputs)}
    allocations = []
    for view in graph.outputs:
        if view.slot not in bases:
            bases[view.slot] = len(bases), 0
            allocations.append(view.slot.size)
    offsets, arena_bytes = arena.place(arena.lifetimes(graph.nodes, bases))
    bases.update({slot: (ARENA, offset) for slot, offset in offsets.items()})
    constants: set[Slot] = set()

    def binding(view: View) -> tuple[int, int]:
        if view.is_constant:
            constants.add(view.slot)
            return ABSOLUTE, view.address
        place, offset = bases[view.slot]
        return place, offset + view.offset

    instructions = []
    for node in graph.nodes:
        step = node.primitive.prepare(*node.arguments)
        assert step is not None, "a node is only recorded, or rewritten, in a form that its primitive takes"
        instructions.append((step, [binding(view) for view in operands_in(node.arguments)]))
    program, changed = (
        Program(instructions, arena_bytes, constants),
        {view.slot for node in graph.nodes for view in node.writes},
    )
    return Executable(
        program,
        allocations,
        [Result(bases[view.slot][0], view._replace(offset=binding(view)[1])) for view in graph.outputs],
        [place for place, view in enumerate(graph.inputs) if view.slot in changed],
        sys.getsizeof(program) + sum([slot.size for slot in constants]),
    )

"""From a graph to a Program."""

import sys
from typing import Any, NamedTuple, cast

from convdrop._backend import ABSOLUTE, ARENA, HOST, Bound, Program, Step
from convdrop._program import arena
from convdrop._program.graph import Graph, Node, Slot, View, operands_in, slots_written, with_operands


class Result(NamedTuple):
    """`view` lies in the program's operand at `place`, with an offset from that operand's address."""

    place: int
    view: View


class Executable(NamedTuple):
    """The program's operands are the address of each input's first element, then that of each new allocation."""

    program: Program  # on a GPU, a CudaProgram, which is called and timed alike
    allocations: list[int]
    results: list[Result]
    written: list[int]  # the inputs that it changes
    held_bytes: int  # its steps and constants


def _step(node: Node) -> Step:
    step = node.primitive.prepare(*node.arguments)
    assert step is not None, "a node is only recorded, or rewritten, in a form that its primitive takes"
    return step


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

    def bound(view: View) -> Bound:
        if view.is_constant and view.slot.packings is None:
            view.slot.packings = {}
        return Bound(*binding(view), view.shape, view.strides, view.dtype, view.slot.packings)

    def result(view: View) -> Result:
        place, offset = binding(view)
        return Result(place, view._replace(offset=offset))

    if graph.backend is HOST:
        instructions = [(_step(node), [binding(view) for view in operands_in(node.arguments)]) for node in graph.nodes]
        program = Program(instructions, arena_bytes, constants)
    else:
        steps = [(node.primitive, with_operands(node.arguments, bound)) for node in graph.nodes]
        program = cast(Any, graph.backend).program(steps, len(graph.inputs) + len(allocations), arena_bytes, constants)
    changed = slots_written(graph.nodes)
    return Executable(
        program,
        allocations,
        list(map(result, graph.outputs)),
        [place for place, view in enumerate(graph.inputs) if view.slot in changed],
        sys.getsizeof(program) + sum([slot.size for slot in constants]),
    )

"""Arithmetic with a number that changes on every call, as the step size does in PyTorch's optimisers.

Such a call would never be known. Here its key leaves the number out, and only its one step is prepared again.
To find where the number goes, it is traced down to its primitive, where known.py only notes which Program ran.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from convdrop._backend import HOST, Key, Program, RoutedProgram, cache
from convdrop._core.dtypes import DType
from convdrop._program import calls
from convdrop._program.graph import Graph, View
from convdrop.torch._calls import programs
from convdrop.torch._calls.autograd import is_recorded
from convdrop.torch._calls.binding import Arguments, Options
from convdrop.torch._calls.half import WIDE
from convdrop.torch._calls.route import may_overwrite
from convdrop.torch._crossing import to_array
from convdrop.torch._routing.known import LEFT_TO_PYTORCH

# None of these chooses its arithmetic by an ordinary number's value.
_NAMES = ["add", "add_", "mul", "mul_", "__mul__", "div", "div_", "__truediv__", "addcmul_", "addcdiv_"]
FUNCTIONS = frozenset([getattr(home, name) for home in (torch, torch.Tensor) for name in _NAMES if hasattr(home, name)])
# An ordinary number lies between these in size, far from where float32 would make it 0 or infinite.
_LEAST, _GREATEST = 1e-30, 1e30


class _Template(NamedTuple):
    """One operator, with None for the number among its operands."""

    program: RoutedProgram
    head: tuple[str, DType, View]  # the operator, its T and its result
    operands: list[View | float | None]
    bindings: list[tuple[int, int]]
    overwrites: bool

    def run(self, tensors: list[Any], number: float) -> Any:
        if self.overwrites and not may_overwrite(tensors[0]):
            return None
        operands = [number if each is None else each for each in self.operands]
        step: Any = HOST.elementwise.prepare(*self.head, operands)
        results = self.program.run(tensors, False, Program([(step, self.bindings)]))
        return results and results[0]


def _key_of(function: Any, tensors: list[Any], arguments: Arguments, options: Options) -> tuple[Key | None, float]:
    """For operands of one shape and dtype, followed by the number."""
    values, first = [*arguments, *options.values()], tensors[0]
    number = values[-1]
    if (
        type(number) is not float
        or len(values) != len(tensors) + 1
        or not _LEAST < abs(number) < _GREATEST
        or abs(number) == 1
        or first.dtype not in WIDE
        or any(each.dtype is not first.dtype or each.shape != first.shape for each in tensors[1:])
        or is_recorded(tensors)
    ):
        return None, 0
    return programs.key_of(((_Template, function), list(options)), tensors, False), number


def scaled(
    exact: Key, tensors: list[Any], function: Any, arguments: Arguments, options: Options, route: Callable[[], Any]
) -> Any:
    """The call's result, or None if nothing was done. `exact` is its key with the number, and `route` makes it."""
    key, number = _key_of(function, tensors, arguments, options) if tensors else (None, 0)
    found = key and cache.find(key)
    if type(found) is _Template:
        return found.run(tensors, number)
    if found is LEFT_TO_PYTORCH:
        return function(*arguments, **options)
    # Only new numbers count.
    if key is None or cache.find(exact) is not None or not calls.is_due(key):
        return None
    inputs = [to_array(each, False) for each in tensors]
    trace = calls.CallTrace(key, inputs)
    with trace.watching():
        result = route()
    if trace.is_whole and not trace.graph.nodes and tensors[0].numel() > 1:
        calls.keep(key, LEFT_TO_PYTORCH, 0)
    elif trace.graph.nodes and (executable := trace.executable([to_array(result, False)])):
        program = programs.routed_program(executable, inputs, [True])
        if program and (template := _template(trace.graph, program, number)):
            calls.keep(key, template, executable.held_bytes)
    return result


def _template(graph: Graph, program: RoutedProgram, number: float) -> _Template | None:
    node, (result,) = graph.nodes[0], graph.outputs
    if len(graph.nodes) > 1 or node.primitive is not HOST.elementwise or node.writes[0].slot is not result.slot:
        return None
    name, dtype, out, given = node.arguments
    operands = [None if type(each) is float and each == number else each for each in given]
    slots, views = [view.slot for view in (*graph.inputs, result)], [*node.writes, *node.reads]
    if operands.count(None) != 1 or any(view.offset or view.slot not in slots for view in views):
        return None
    bindings = [(slots.index(view.slot), 0) for view in views]
    return _Template(program, (name, dtype, out), operands, bindings, result.slot is slots[0])

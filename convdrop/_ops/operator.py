"""An operator of include/elementwise.h, joined to its derivative rules."""

from collections.abc import Callable, Sequence
from typing import Any

from convdrop._array import Array, elementwise, summed
from convdrop._core.layout import Shape, broadcast_shapes
from convdrop._graph.mode import state
from convdrop._graph.record import RESULT, ZERO, Rule, record
from convdrop._graph.variable import V, Variable
from convdrop._ops.views import expand, sum_to


class Operator:
    """Each keyword is an operand, in order. Its value gives that operand's gradient before broadcasting is undone.

    A rule takes the cotangent, then whichever operands it names, or `result`. Only those are saved.
    Operands share one dtype and device, and any but one may be a number.
    """

    def __init__(self, name: str, /, **rules: Callable[..., Any] | None) -> None:
        self.name, order = name, [*rules, "result"]
        self._rules = [
            (at, argument, rule, [order.index(use) for use in rule.__code__.co_varnames[1 : rule.__code__.co_argcount]])
            for at, (argument, rule) in enumerate(rules.items())
            if rule is not None
        ]

    def __call__(self, *operands: V | float) -> V:
        arrays = [operand._array if isinstance(operand, Variable) else operand for operand in operands]
        return self.record(elementwise(self.name, *arrays), operands)

    def summed(self, axes: Shape, *operands: V) -> V:
        """The sum of the values, with size 1 on `axes`. The values themselves are never stored."""
        shape: Shape = ()
        for operand in operands:
            shape = broadcast_shapes(self.name, shape, operand._array.shape)
        return self.record(summed(self.name, axes, *[operand._array for operand in operands]), operands, shape)

    def saves(self, operands: Sequence[object]) -> set[int]:
        """The places of the operands that a recorded call would save."""
        return {use for at, _, _, uses in self._rules if _needs_gradient(operands[at]) for use in uses}

    def record(self, array: Array, operands: Sequence[V | float], summed_shape: Shape | None = None) -> V:
        rules: list[Rule[V]] = []
        if state.recording:
            values = (*operands, RESULT)
            for at, argument, rule, uses in self._rules:
                operand: Any = operands[at]
                if _needs_gradient(operand):
                    gradient = _unbroadcast(rule, operand._array.shape, summed_shape)
                    rules.append((argument, operand, gradient, *[values[use] for use in uses]))
        return record(self.name, array, *rules)


def _needs_gradient(operand: object) -> bool:
    return isinstance(operand, Variable) and operand._requires_grad


def _unbroadcast(rule: Callable[..., Any], shape: Shape, summed_shape: Shape | None) -> Callable[..., Any]:
    def gradient(cotangent: Variable, *saved: object) -> Any:
        spread = rule(cotangent if summed_shape is None else expand(cotangent, summed_shape), *saved)
        return spread if spread is ZERO else sum_to(spread, shape)

    return gradient

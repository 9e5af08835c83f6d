"""How a built-in operation states its derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from convdrop._array import Array
from convdrop._graph.mode import state
from convdrop._graph.variable import Edge, Node, Saved, V, Variable, released

RESULT: Final = "the operation's own result"

# A gradient that is known to be zero. The engine passes it on without running the rules behind it.
ZERO: Final = object()

# (argument name, operand, gradient, *saved). The operand's gradient is gradient(cotangent, *saved).
# It must reach tensors only through `saved`, so that they are checked for changes and can be freed.
Rule = tuple[str, V | None, Callable[..., V], *tuple[Variable | str, ...]]


class _Primitive(Node):
    __slots__ = ("gradients", "saved")

    gradients: list[Callable[..., Any]]
    saved: list[list[Saved]] | None

    def backward(self, cotangents: Sequence[Any], wanted: Sequence[bool]) -> Sequence[object]:
        if self.saved is None:
            raise released(self)
        return [
            gradient(cotangents[0], *[value.restore(self) for value in saved]) if needed else None
            for gradient, saved, needed in zip(self.gradients, self.saved, wanted, strict=True)
        ]

    def release(self) -> None:
        if self.saved is not None and any(self.saved):
            self.saved = None


def zero_gradient(cotangent: Any) -> Any:
    return ZERO


def record(name: str, array: Array, first: Rule[V], *others: Rule[V]) -> V:
    """Wraps an operation's result. Only the rules of operands that need a gradient are kept."""
    assert first[1] is not None
    result = first[1]._of(array)
    if not state.recording:
        return result
    edges, gradients, saved = [], [], []
    for argument, operand, gradient, *values in (first, *others):
        if operand is not None and operand._requires_grad:
            edges.append(Edge.to(operand, argument))
            gradients.append(gradient)
            saved.append([Saved(value) if isinstance(value, Variable) else Saved(result, 0) for value in values])
    if edges:
        node = _Primitive(name, edges)
        node.gradients, node.saved = gradients, saved
        result._node, result._requires_grad = node, True
    return result

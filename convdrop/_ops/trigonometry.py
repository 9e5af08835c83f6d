"""The circular functions and their derivatives. In every rule, `c` is the cotangent."""

from convdrop._array import elementwise
from convdrop._graph.variable import V
from convdrop._ops.arithmetic import add, compare, div, mul, neg, where
from convdrop._ops.operator import Operator

_sin: Operator = Operator("sin", a=lambda c, a: mul(c, cos(a)))
_cos: Operator = Operator("cos", a=lambda c, a: mul(c, neg(sin(a))))


def _shifted_sine(operator: Operator, x: V, quarter_turns: int) -> V:
    values = elementwise("near_sine", x._array, quarter_turns)
    return operator.record(values.assign("mended_sine", values, x._array, quarter_turns), [x])


def sin(x: V) -> V:
    return _shifted_sine(_sin, x, 0)


def cos(x: V) -> V:
    return _shifted_sine(_cos, x, 1)


def _over_square(c: V, numerator: V, y: V, x: V) -> V:
    """As in PyTorch, the origin has a gradient of 0."""
    square = add(mul(y, y), mul(x, x))
    return mul(c, div(numerator, where(compare("eq", square, 0), 1, square)))


atan2: Operator = Operator(
    "atan2", y=lambda c, y, x: _over_square(c, x, y, x), x=lambda c, y, x: _over_square(c, neg(y), y, x)
)

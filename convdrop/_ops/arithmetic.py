"""Elementwise operations. Binary ones broadcast; `promoted` brings their operands to one dtype first."""

from convdrop import _host
from convdrop._arguments import float64
from convdrop._array import elementwise
from convdrop._graph.record import RESULT, record, zero_gradient
from convdrop._graph.variable import V
from convdrop._ops.operands import check_same_device
from convdrop._ops.views import cast, clone, sum_to


def constant(value: float, like: V) -> V:
    return like._of(_host.scalar(value, like._array))


def promoted(call: str, a: V, b: V) -> tuple[V, V]:
    """As in PyTorch: the wider dtype wins, but a 0-D tensor yields to one with axes."""
    check_same_device(call, "the left operand", a, "the right", b)
    left, right = a._array, b._array
    if left.dtype is right.dtype:
        return a, b
    dtype = float64 if bool(left.shape) == bool(right.shape) else left.dtype if left.shape else right.dtype
    return cast(a, dtype), cast(b, dtype)


def add(a: V, b: V) -> V:
    left, right = a._array.shape, b._array.shape
    return record(
        "add",
        elementwise("add", a._array, b._array),
        ("input", a, lambda c: sum_to(c, left)),
        ("other", b, lambda c: sum_to(c, right)),
    )


def sub(a: V, b: V) -> V:
    left, right = a._array.shape, b._array.shape
    return record(
        "sub",
        elementwise("sub", a._array, b._array),
        ("input", a, lambda c: sum_to(c, left)),
        ("other", b, lambda c: neg(sum_to(c, right))),
    )


def mul(a: V, b: V) -> V:
    left, right = a._array.shape, b._array.shape
    return record(
        "mul",
        elementwise("mul", a._array, b._array),
        ("input", a, lambda c, b: sum_to(mul(c, b), left), b),
        ("other", b, lambda c, a: sum_to(mul(c, a), right), a),
    )


def div(a: V, b: V) -> V:
    left, right = a._array.shape, b._array.shape
    return record(
        "div",
        elementwise("div", a._array, b._array),
        ("input", a, lambda c, b: sum_to(div(c, b), left), b),
        ("other", b, lambda c, a, b: neg(sum_to(mul(c, div(div(a, b), b)), right)), a, b),
    )


def neg(x: V) -> V:
    return record("neg", elementwise("neg", x._array), ("input", x, lambda c: neg(c)))


def sqrt(x: V) -> V:
    return record("sqrt", elementwise("sqrt", x._array), ("input", x, lambda c, root: div(c, add(root, root)), RESULT))


def relu(x: V) -> V:
    return record("relu", elementwise("relu", x._array), ("input", x, lambda c, y: _where_positive(c, y), RESULT))


def _where_positive(x: V, gate: V) -> V:
    return record(
        "relu backward",
        elementwise("where_positive", x._array, gate._array),
        ("grad_output", x, lambda c, gate: _where_positive(c, gate), gate),
        ("result", gate, zero_gradient),
    )


def power(x: V, exponent: int) -> V:
    if exponent == 1:
        return clone(x)
    one, square, product, bits = _host.scalar(1, x._array), x._array, None, abs(exponent)
    while bits:
        if bits & 1:
            product = square if product is None else elementwise("mul", product, square)
        bits >>= 1
        if bits:
            square = elementwise("mul", square, square)
    if product is None:
        return record("pow", x._array.empty_like().assign("copy", one), ("input", x, zero_gradient))

    def gradient(c: V, x: V) -> V:
        return mul(c, mul(constant(exponent, x), x if exponent == 2 else power(x, exponent - 1)))

    return record("pow", product if exponent > 0 else elementwise("div", one, product), ("input", x, gradient, x))

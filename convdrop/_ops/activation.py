"""The activation functions and their derivatives. In every rule, `c` is the cotangent."""

from math import inf

from convdrop._backend import active_trace
from convdrop._backend.protocol import Column, Statement
from convdrop._graph.mode import state
from convdrop._graph.record import record, zero_gradient
from convdrop._graph.variable import V
from convdrop._ops.arithmetic import (
    NORMAL_PEAK,
    add,
    compare,
    div,
    exp,
    minimum,
    mul,
    mul_into_gate,
    mul_saturated,
    neg,
    sub,
    where,
)
from convdrop._ops.operator import Operator, evaluated

relu: Operator = Operator("relu", a=lambda c, result: _where_positive(c, result))
_where_positive: Operator = Operator("where_positive", a=lambda c, gate: _where_positive(c, gate), gate=zero_gradient)

# leak(x, x, slope) is a leaky ReLU.
leak: Operator = Operator(
    "leak",
    a=lambda c, gate, slope: leak(c, gate, slope),
    gate=zero_gradient,
    slope=lambda c, a, gate: where(compare("lt", 0, gate), 0, mul(c, a)),
)

tanh: Operator = Operator("tanh", a=lambda c, result: _tanh_backward(c, result))
_tanh_backward: Operator = Operator(
    "tanh_backward", a=lambda c, y: _tanh_backward(c, y), y=lambda c, a, y: mul(mul(c, a), mul(y, -2))
)

sigmoid: Operator = Operator("sigmoid", a=lambda c, result: _sigmoid_backward(c, result))
_sigmoid_backward: Operator = Operator(
    "sigmoid_backward", a=lambda c, y: _sigmoid_backward(c, y), y=lambda c, a, y: mul(mul(c, a), sub(1, add(y, y)))
)
_saturated_sigmoid_backward: Operator = Operator(
    "saturated_sigmoid_backward",
    a=lambda c, y: _sigmoid_backward(c, y),
    y=lambda c, a, y: mul(mul_saturated(c, a), sub(1, add(y, y))),
)


def _elu_gradient(c: V, a: V, alpha: float) -> V:
    if not state.recording:
        return evaluated("elu_backward", c, a, alpha)
    positive = compare("lt", 0, a)
    return where(positive, c, mul(c, mul(exp(where(positive, 0, a)), alpha)))


elu: Operator = Operator("elu", a=_elu_gradient, alpha=None)


def _softplus_gradient(c: V, a: V, beta: float, threshold: float) -> V:
    if not state.recording:
        return evaluated("softplus_backward", c, a, beta, threshold)
    scaled = mul(a, beta)
    return where(compare("lt", threshold, scaled), c, mul(c, sigmoid(scaled)))


softplus: Operator = Operator("softplus", a=_softplus_gradient, beta=None, threshold=None)


def softplus_of_both_signs(x: V) -> tuple[V, V]:
    """Of `-x` and of `x`, with no threshold. They share their logarithm."""
    tail, negated = evaluated("softplus", evaluated("neg", evaluated("abs", x)), 1, inf), neg(x)
    below, above = (evaluated("add", evaluated("relu", each), tail)._array for each in (negated, x))
    return softplus.record(below, (negated, 1, inf)), softplus.record(above, (x, 1, inf))


def _gelu_curvature(c: V, a: V) -> V:
    square = mul_into_gate(a, a)
    return mul(c, mul_saturated(mul(exp(mul(square, -0.5)), NORMAL_PEAK), sub(2, square)))


gelu: Operator = Operator(
    "gelu", a=lambda c, a: mul(c, _gelu_slope(a)) if state.recording else evaluated("gelu_backward", c, a)
)
_gelu_slope: Operator = Operator("gelu_slope", a=_gelu_curvature)


# The gate of the approximation is sigmoid(a * (_GATE_CUBIC * a^2 + _GATE_LINEAR)), since tanh(u) = 2 sigmoid(2u) - 1.
_GATE_CUBIC, _GATE_LINEAR = 0.07135481627260025, 1.5957691216057308
# Past this square the gate is 0 or 1 anyway, and an overflow would make its slope NaN.
_LARGEST_GATE_SQUARE = 1e4


def _gelu_tanh_gradient(c: V, a: V) -> V:
    if not state.recording:
        return evaluated("gelu_tanh_backward", c, a)
    cubic = mul(minimum(mul_into_gate(a, a), _LARGEST_GATE_SQUARE), _GATE_CUBIC)
    gate = sigmoid(mul_into_gate(a, add(cubic, _GATE_LINEAR)))
    return mul(c, add(gate, mul(_saturated_sigmoid_backward(a, gate), add(mul(cubic, 3), _GATE_LINEAR))))


gelu_tanh: Operator = Operator("gelu_tanh", a=_gelu_tanh_gradient)


# The columns of `_in_one_update`: the gradient, the cotangent, the saved operand, and two temporaries.
_OUT, _C, _A, _FIRST, _SECOND = map(Column, range(5))


def _in_one_update(statements: tuple[Statement, ...], c: V, a: V) -> V | None:
    """A rule in one pass, or None. A recorded rule needs separate operators, and a trace fuses those by itself."""
    if state.recording or active_trace() is not None or not a._array.size:
        return None
    out = c._array.empty_like() if 0 not in c._array.strides else a._array.empty_like()
    return a._of(out) if out.storage.backend.update(statements, [(out, c._array, a._array)]) else None


def _hardtanh_gradient(c: V, result: V, low: float, high: float) -> V:
    statements: tuple[Statement, ...] = (
        *([("sub", _FIRST, (_A, low))] if low else []),
        ("where_positive", _FIRST, (_C, _FIRST if low else _A)),
        ("sub", _SECOND, (high, _A)),
        ("where_positive", _OUT, (_FIRST, _SECOND)),
    )
    if (gradient := _in_one_update(statements, c, result)) is not None:
        return gradient
    above = _where_positive(c, sub(result, low) if low else result)
    return _where_positive(above, sub(high, result))


# Unlike clamp's, its gradient is 0 on the bounds. So the rule needs only the result, and the input may be overwritten.
hardtanh: Operator = Operator("clamp", a=_hardtanh_gradient, low=None, high=None)


# These save only their input. A rule that is recorded computes the gate again, with its history.


def _hard_gate(a: V) -> tuple[V, V]:
    """Before and after its division by 6."""
    clamped = hardtanh(add(a, 3), 0, 6)
    return clamped, div(clamped, 6)


def _hardsigmoid_gradient(c: V, a: V) -> V:
    if not state.recording:
        return evaluated("hardsigmoid_backward", c, a)
    return _hardtanh_gradient(div(c, 6), _hard_gate(a)[0], 0, 6)


def _hardswish_gradient(c: V, a: V) -> V:
    if not state.recording:
        return evaluated("hardswish_backward", c, a)
    clamped, gate = _hard_gate(a)
    return add(mul(c, gate), _hardtanh_gradient(div(mul_saturated(c, a), 6), clamped, 0, 6))


def _silu_gradient(c: V, a: V) -> V:
    if not state.recording:
        return evaluated("silu_backward", c, a)
    gate = sigmoid(a)
    return add(mul(c, gate), _sigmoid_backward(mul_saturated(c, a), gate))


_MISH_SOFTPLUS = 1.0, 20.0  # its beta and threshold
_MISH_GRADIENT: tuple[Statement, ...] = (
    ("softplus", _FIRST, (_A, *_MISH_SOFTPLUS)),
    ("tanh", _FIRST, (_FIRST,)),
    ("mul_saturated", _SECOND, (_C, _A)),
    ("tanh_backward", _SECOND, (_SECOND, _FIRST)),
    ("softplus_backward", _SECOND, (_SECOND, _A, *_MISH_SOFTPLUS)),
    ("mul", _FIRST, (_C, _FIRST)),
    ("add", _OUT, (_FIRST, _SECOND)),
)


def _mish_gradient(c: V, a: V) -> V:
    if (gradient := _in_one_update(_MISH_GRADIENT, c, a)) is not None:
        return gradient
    gate = tanh(softplus(a, *_MISH_SOFTPLUS))
    return add(mul(c, gate), _softplus_gradient(_tanh_backward(mul_saturated(c, a), gate), a, *_MISH_SOFTPLUS))


hardsigmoid: Operator = Operator("hardsigmoid", a=_hardsigmoid_gradient)
hardswish: Operator = Operator("hardswish", a=_hardswish_gradient)
silu: Operator = Operator("silu", a=_silu_gradient)


def mish(x: V) -> V:
    gate = evaluated("tanh", evaluated("softplus", x, *_MISH_SOFTPLUS))._array
    return record("mish", gate.assign("gated", x._array, gate), ("input", x, _mish_gradient, x))


# These are made of the operators above, whose rules give their derivatives.

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def selu(x: V) -> V:
    return mul(elu(x, _SELU_ALPHA), _SELU_SCALE)


def logsigmoid(x: V) -> V:
    return neg(softplus(neg(x), 1.0, inf))

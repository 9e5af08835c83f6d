"""Elementwise functions of several operands. They broadcast, and mix dtypes as PyTorch does."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, Any

from convdrop._core import layout
from convdrop._core.arguments import choice, number, representable
from convdrop._core.dtypes import DType, bool_, int64, uint8
from convdrop._functions.operands import as_operand, as_tensor, common_dtype, is_tensor, promoted
from convdrop._graph.variable import Variable
from convdrop._ops import arithmetic as ops
from convdrop._ops.checks import check_same_device
from convdrop._ops.operator import Operator
from convdrop._ops.selection import count_true
from convdrop._ops.views import cast

if TYPE_CHECKING:
    from convdrop._tensor import Tensor

# The operator and its operands: all that is needed to compute in place or out of place.
OperatorCall = tuple[Operator, list[Any]]


def _run(operation: OperatorCall) -> Tensor:
    operator, operands = operation
    result: Tensor = operator(*operands)
    return result


def refuse_bools(call: str, dtype: DType) -> None:
    if dtype is bool_:
        raise TypeError(f"{call}: it is not defined on bool. Use ~, &, | or ^, or convert with .long().")


def add_or_subtract(call: str, input: Any, other: Any, alpha: Any, subtract: bool) -> OperatorCall:
    dtype, operands = promoted(call, input, other)
    alpha = alpha if type(alpha) is int and alpha == 1 else number(call, "alpha", alpha)
    if alpha == 1 and dtype is bool_ and not subtract:
        return ops.bitwise_or, operands
    refuse_bools(call, dtype)
    if type(alpha) is int and alpha == 1:
        return ops.sub if subtract else ops.add, operands
    if dtype.kind != "f" and type(alpha) is float:
        raise TypeError(f"{call}: alpha={alpha} is a float, but the operands are {dtype}. Convert them with .float().")
    return ops.add_scaled, [*operands, -alpha if subtract else alpha]


def add(input: Tensor | float, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """`input + other * alpha`."""
    return _run(add_or_subtract("add", input, other, alpha, subtract=False))


def sub(input: Tensor | float, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """`input - other * alpha`."""
    return _run(add_or_subtract("sub", input, other, alpha, subtract=True))


def mul(input: Tensor | float, other: Tensor | float) -> Tensor:
    """`input * other`."""
    return _run((ops.mul, promoted("mul", input, other)[1]))


def div(input: Tensor | float, other: Tensor | float, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, which is float32 for integers. With `rounding_mode="floor"` it is `input // other`."""
    if rounding_mode is None:
        return _run((ops.div, promoted("div", input, other, floats=True)[1]))
    choice("div", "rounding_mode", rounding_mode, ["floor"])
    return _divide_whole(ops.floor_divide, input, other)


def _divide_whole(operator: Operator, input: Any, other: Any) -> Tensor:
    dtype, (a, b) = promoted(operator.name, input, other)
    refuse_bools(operator.name, dtype)
    if dtype.kind != "f" and count_true(ops.compare("eq", _as_tensor_like(b, a, dtype), 0)._array):
        raise ZeroDivisionError(f"{operator.name}: an integer is divided by 0. Convert it with .float() to get Inf.")
    return _run((operator, [a, b]))


def _as_tensor_like(operand: Any, like: Any, dtype: DType) -> Any:
    return operand if isinstance(operand, Variable) else ops.constant(operand, like, dtype)


def floor_divide(input: Tensor | float, other: Tensor | float) -> Tensor:
    """`input // other`, as in Python."""
    return _divide_whole(ops.floor_divide, input, other)


def remainder(input: Tensor | float, other: Tensor | float) -> Tensor:
    """`input % other`, as in Python."""
    return _divide_whole(ops.remainder, input, other)


def pow(input: Tensor | float, exponent: Tensor | float) -> Tensor:
    """`input ** exponent`. A whole number as the exponent multiplies, and 0.5 takes the square root."""
    dtype, (base, power) = promoted("pow", input, exponent)
    if dtype.kind != "f" and (isinstance(power, Variable) or power < 0):
        raise TypeError(f"pow: {dtype} only takes a number from 0 up as its exponent. Convert it with .float().")
    if isinstance(power, Variable):
        return _run((ops.power, [base, power]))
    if abs(power) < 2**63 and power == int(power):
        result: Tensor = ops.whole_power(base, int(power))
        return result
    if power in (0.5, -0.5):
        return _run((ops.sqrt if power > 0 else ops.rsqrt, [base]))
    return _run((ops.power, [base, power]))


def maximum(input: Tensor, other: Tensor) -> Tensor:
    """The larger of each pair, or NaN if either is. Equal ones share the gradient."""
    return _run((ops.maximum, promoted("maximum", input, other)[1]))


def minimum(input: Tensor, other: Tensor) -> Tensor:
    """The smaller of each pair, or NaN if either is. Equal ones share the gradient."""
    return _run((ops.minimum, promoted("minimum", input, other)[1]))


def clamp(input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """Each element, brought within the bounds. The gradient passes on the bounds themselves."""
    if min is None and max is None:
        raise TypeError("clamp: both min and max are None. Pass at least one.")
    dtype, (x, *given) = promoted("clamp", input, *[bound for bound in (min, max) if bound is not None])
    refuse_bools("clamp", dtype)
    low, high = {uint8: (0, 255), int64: (-(2**63), 2**63 - 1)}.get(dtype, (-inf, inf))
    if not all(isinstance(bound, Variable) or not (bound < low or bound > high) for bound in given):
        raise OverflowError(f"clamp: min={min} or max={max} does not fit in {dtype}. Convert with .long().")
    return _run((ops.clamp, [x, low if min is None else given[0], high if max is None else given[-1]]))


def clamp_min(input: Tensor, min: Tensor | float) -> Tensor:
    """`clamp(input, min=min)`."""
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Tensor | float) -> Tensor:
    """`clamp(input, max=max)`."""
    return clamp(input, max=max)


def where(condition: Tensor, input: Tensor | float, other: Tensor | float) -> Tensor:
    """`input` where `condition` holds, and `other` elsewhere."""
    condition = as_tensor("where", "condition", condition)
    if condition.dtype is not bool_:
        raise TypeError(f"where: condition has dtype {condition.dtype}, not bool. Compare it, as in `condition != 0`.")
    pair = [as_operand("where", input), as_operand("where", other)]
    if not any(isinstance(each, Variable) for each in pair):
        pair[1] = ops.constant(pair[1], condition, common_dtype(pair))
    _, pair = promoted("where", *pair)
    for each in pair:
        if isinstance(each, Variable):
            check_same_device("where", "condition", condition, "an operand", each)
            layout.broadcast_shapes("where", condition.shape, each._array.shape)
    return _run((ops.where, [condition, *pair]))


def masked_fill(input: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    """`value` where `mask` holds, and `input` elsewhere."""
    x, filler = as_tensor("masked_fill", "input", input), as_operand("masked_fill", value)
    return where(mask, cast(filler, x.dtype) if is_tensor(filler) else representable("masked_fill", filler, x.dtype), x)


def lerp(input: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    """`input + weight * (end - input)`."""
    return add(input, mul(weight, sub(end, input)))


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """`input + tensor1 * tensor2 * value`."""
    product = mul(tensor1, tensor2)
    if product._array.dtype is uint8:
        # It has wrapped around, which it must not where `input` is wider.
        product = mul(*promoted("addcmul", input, tensor1, tensor2)[1][1:])
    return add(input, product, alpha=value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """`input + tensor1 / tensor2 * value`."""
    return add(input, div(tensor1, tensor2), alpha=value)

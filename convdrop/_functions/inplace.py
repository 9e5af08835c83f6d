"""The methods that write in place."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from convdrop import _random
from convdrop._backend import StandardFloatMode
from convdrop._core import dtypes
from convdrop._core.arguments import real
from convdrop._functions.arithmetic import OperatorCall, add_or_subtract, addcdiv, addcmul, lerp, refuse_bools
from convdrop._functions.operands import as_operand, is_tensor, promoted
from convdrop._graph.mode import state
from convdrop._graph.variable import Variable
from convdrop._ops import activation
from convdrop._ops import arithmetic as ops
from convdrop._ops.inplace import as_element, check_writable, copy_into, update
from convdrop._ops.views import clone
from convdrop._random import Generator

if TYPE_CHECKING:
    from convdrop._tensor import Tensor

Arguments = ParamSpec("Arguments")


def _check_result(call: str, target: Tensor, dtype: dtypes.DType) -> None:
    if not dtypes.can_hold(target.dtype, dtype):
        raise TypeError(
            f"{call}: the result is {dtype}, which a tensor of {target.dtype} cannot hold. Do not work in place."
        )


def _overwrite(call: str, target: Tensor, function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """target = function(*arguments, **options), by way of a fresh result."""
    check_writable(call, target)
    root = target._array.storage.root

    def spared(value: Any) -> Any:
        # A derivative may need the values that are about to be overwritten.
        return clone(value) if isinstance(value, Variable) and value._array.storage.root is root else value

    result = function(*map(spared, arguments), **{name: spared(value) for name, value in options.items()})
    _check_result(call, target, result.dtype)
    return copy_into(call, target, result)


def of(function: Callable[Concatenate[Tensor, Arguments], Tensor]) -> Callable[Concatenate[Tensor, Arguments], Tensor]:
    """The form of a function that overwrites its first operand."""
    name = f"{function.__name__}_"

    def method(input: Tensor, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Tensor:
        return _overwrite(name, input, function, input, *arguments, **options)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`{function.__name__}`, in place."
    method.__dict__["__signature__"] = inspect.signature(function)
    return method


def _in_one_pass(name: str, target: Tensor, *operands: object) -> bool:
    """Runs the table's operator that has the bits of the composed function, if the call is plain enough for it."""
    out, arrays = target._array, list[Any]()
    if out.dtype.kind != "f" or (state.recording and target._requires_grad):
        return False
    for each in operands:
        if isinstance(each, Variable):
            array = each._array
            is_alike = (array.shape, array.dtype, array.storage.backend) == (out.shape, out.dtype, out.storage.backend)
            if not is_alike or (state.recording and each._requires_grad):
                return False
            arrays.append(array.apart_from(out))
        elif type(each) is float or (type(each) is int and abs(each) < 2**24):  # float32 holds these exactly
            arrays.append(each)
        else:
            return False
    if not any(isinstance(each, Variable) for each in operands[:2]) or check_writable(f"{name}_", target):
        return False
    out.overwritten().assign(name, out, *arrays)
    return True


def lerp_(input: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    """`lerp`, in place."""
    return input if _in_one_pass("lerp", input, end, weight) else _overwrite("lerp_", input, lerp, input, end, weight)


def addcmul_(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """`addcmul`, in place."""
    if not is_tensor(value) and _in_one_pass("addcmul", input, tensor1, tensor2, value):
        return input
    return _overwrite("addcmul_", input, addcmul, input, tensor1, tensor2, value=value)


def addcdiv_(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """`addcdiv`, in place."""
    if not is_tensor(value) and _in_one_pass("addcdiv", input, tensor1, tensor2, value):
        return input
    return _overwrite("addcdiv_", input, addcdiv, input, tensor1, tensor2, value=value)


def _update(call: str, target: Tensor, operation: OperatorCall) -> Tensor:
    operator, operands = operation
    first: Tensor = operands[0]
    others = operands[1:]
    if first is target:
        return update(call, operator, target, *others)
    _check_result(call, target, first.dtype)
    return _overwrite(call, target, operator, first, *others)


def add_(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """Adds `other * alpha` in place."""
    return _update("add_", input, add_or_subtract("add_", input, other, alpha, subtract=False))


def sub_(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """Subtracts `other * alpha` in place."""
    return _update("sub_", input, add_or_subtract("sub_", input, other, alpha, subtract=True))


def mul_(input: Tensor, other: Tensor | float) -> Tensor:
    """Multiplies in place."""
    return _update("mul_", input, (ops.mul, promoted("mul_", input, other)[1]))


def div_(input: Tensor, other: Tensor | float) -> Tensor:
    """Divides in place."""
    return _update("div_", input, (ops.div, promoted("div_", input, other, floats=True)[1]))


def relu_(input: Tensor) -> Tensor:
    """`relu`, in place."""
    refuse_bools("relu_", input.dtype)
    return update("relu_", activation.relu, input)


def _copy(call: str, target: Tensor, value: Tensor | float) -> Tensor:
    source = as_operand(call, value)
    return copy_into(call, target, source.to(target.device) if is_tensor(source) else as_element(call, source, target))


def copy_(input: Tensor, src: Tensor | float) -> Tensor:
    """Overwrites this tensor with `src`, which is broadcast, converted and moved to this device."""
    return _copy("copy_", input, src)


def fill_(input: Tensor, value: Tensor | float) -> Tensor:
    """Overwrites every element with `value`."""
    return _copy("fill_", input, value)


def zero_(input: Tensor) -> Tensor:
    """Overwrites every element with 0."""
    return _copy("zero_", input, 0)


def _draw(call: str, target: Tensor, normal: bool, scale: float, shift: float, generator: object) -> Tensor:
    dtypes.check_float(call, "the tensor", target.dtype)
    check_writable(call, target)
    drawn = _random.drawn(
        _random.resolve(call, generator), target._array.storage.backend, target.dtype, target.shape, normal
    )
    return copy_into(call, target, target._of(drawn.assign("add_scaled", shift, drawn, scale)))


def uniform_(input: Tensor, from_: float = 0, to: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Overwrites this tensor with `from_ + rand() * (to - from_)`."""
    low = real("uniform_", "the lower bound", from_)
    with StandardFloatMode():
        width = real("uniform_", "the upper bound", to, low) - low
    return _draw("uniform_", input, False, width, low, generator)


def normal_(input: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Overwrites this tensor with `mean + randn() * std`."""
    return _draw("normal_", input, True, real("normal_", "std", std, 0), real("normal_", "mean", mean), generator)

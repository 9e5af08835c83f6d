"""NumPy's functions on tensors. Left alone, `np.sum(t)` would call `t.sum` with NumPy's keywords and meanings."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from convdrop._functions.operands import is_tensor
from convdrop._graph.variable import Variable

if TYPE_CHECKING:
    from convdrop._tensor import Tensor

# These only read a shape or a dtype, or index. So they work on any device, and keep the graph.
_TAKE_TENSORS = {
    *(np.shape, np.ndim, np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj),
    *(np.diag_indices_from, np.tril_indices_from, np.triu_indices_from, np.flip, np.take_along_axis, np.trim_zeros),
}
# These write to their first argument, which has this name.
_WRITE_TO_FIRST: dict[object, str] = {
    np.copyto: "dst",
    **dict.fromkeys([np.put, np.putmask, np.fill_diagonal], "a"),
    **dict.fromkeys([np.place, np.put_along_axis], "arr"),
}
_PLAIN: Any = np.empty(0)


def _as_arrays(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_arrays, value))
    return value.numpy() if is_tensor(value) else value


def _size(a: Tensor, axis: Any = None) -> int:
    return np.size(np.broadcast_to(0, a.shape), axis)


def _squeeze(a: Tensor, axis: Any = None) -> Tensor:
    # NumPy refuses an axis whose size is not 1, where the method would skip it.
    return a.reshape(np.squeeze(np.broadcast_to(0, a.shape), axis).shape)


_OWN: dict[object, Callable[..., Any]] = {np.size: _size, np.squeeze: _squeeze}


@lru_cache(maxsize=1024)
def _position_of_out(function: Callable[..., Any]) -> int | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # older releases of NumPy give none for compiled functions
        return None
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return positional.index("out") if "out" in positional else None


def _written(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> object:
    """The argument that a call overwrites, or None. A backward pass that has saved it must notice."""

    def argument(position: int | None, name: str, default: object = None) -> object:
        return arguments[position] if position is not None and position < len(arguments) else options.get(name, default)

    if function in _WRITE_TO_FIRST:
        return argument(0, _WRITE_TO_FIRST[function])
    if function is np.nan_to_num:
        return None if argument(1, "copy", True) else argument(0, "x")
    return argument(_position_of_out(function), "out")


def array_function(
    tensor: Tensor,
    function: Callable[..., Any],
    types: Collection[Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    """`__array_function__`: NumPy's own result for the tensors' `numpy()`."""
    plain = np.ndarray.__array_function__
    if not all(issubclass(kind, Variable) or kind.__array_function__ is plain for kind in types):
        return NotImplemented
    if function in _OWN:
        return _OWN[function](*arguments, **options)
    if function not in _TAKE_TENSORS:
        written = _written(function, arguments, options)
        arguments, options = _as_arrays(arguments), {name: _as_arrays(value) for name, value in options.items()}
        if is_tensor(written):
            written._array.overwritten()
    # This runs the function without asking its arguments again.
    return plain(_PLAIN, function, (np.ndarray,), arguments, options)

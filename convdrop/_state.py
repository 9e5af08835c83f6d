"""What modules and optimisers share in keeping and loading their state."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from convdrop import _creation
from convdrop._core import dtypes, foreign
from convdrop._core.arguments import flag
from convdrop._ops.inplace import check_writable
from convdrop._tensor import Tensor


def zero_grads(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    flag("zero_grad", "set_to_none", set_to_none)
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = None if set_to_none else parameter.grad.detach().zero_()


def checked_mapping(call: str, name: str, value: object, *keys: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{call}: {name} is a {type(value).__name__}. Pass what state_dict() returned.")
    if missing := [key for key in keys if key not in value]:
        raise ValueError(f"{call}: {name} lacks {', '.join(missing)}, so it came from another kind of object.")
    return value


def as_stored(call: str, name: str, value: Any) -> Any:
    """A tensor of ours as it is, and any other library's as a NumPy array that `tensor` takes."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, np.ndarray | np.generic):
        if not foreign.is_tensor(value):
            raise TypeError(f"{call}: {name} is a {type(value).__name__}. It must be a tensor or an array.")
        value = foreign.to_numpy(call, name, value)
    return foreign.widened(call, name, np.asanyarray(value))


def fitted(call: str, name: str, value: Any, like: Tensor) -> Tensor:
    """A stored value as a tensor that can be copied into `like` without fail."""
    value = as_stored(call, name, value)
    if (value.shape, like.shape) == ((1,), ()):  # as in PyTorch; np.ascontiguousarray gives a scalar an axis
        value = value.reshape(())
    if value.shape != like.shape:
        raise RuntimeError(
            f"{call}: {name} has shape {value.shape}, but {like.shape} is needed. Check the model's sizes."
        )
    check_writable(call, like.detach())
    # A copy, since the value may share memory with something that is loaded before it.
    result = _creation.tensor(value, dtype=like.dtype, device=like.device)
    # A state that was cast whole to half precision has batch norm's count as a float.
    if not dtypes.can_hold(like.dtype, value.dtype):
        given = _creation.tensor(value, dtype=dtypes.float64, device=like.device)
        if not (result.double() == given).all():
            raise RuntimeError(
                f"{call}: {name} has {value.dtype} values that {like.dtype} cannot hold. Convert it first."
            )
    return result


def write_whole(write: Callable[[], object]) -> None:
    """Runs a write that is safe to repeat. Ctrl-C takes effect once it is complete."""
    try:
        write()
    except KeyboardInterrupt:
        write()
        raise

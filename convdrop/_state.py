"""What modules and optimisers share in keeping and loading their state."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from convdrop import _creation, _dtypes
from convdrop._arguments import flag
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


def fitted(call: str, name: str, value: Any, like: Tensor) -> Tensor:
    """A stored value as a tensor that can be copied into `like` without fail."""
    if not isinstance(value, Tensor | np.ndarray | np.generic):
        if not hasattr(value, "__dlpack__"):
            raise TypeError(f"{call}: {name} is a {type(value).__name__}. It must be a tensor or an array.")
        value = np.from_dlpack(value.detach().cpu().resolve_neg() if hasattr(value, "resolve_neg") else value)
    if value.shape != like.shape:
        raise RuntimeError(
            f"{call}: {name} has shape {value.shape}, but {like.shape} is needed. Check the model's sizes."
        )
    if not _dtypes.can_hold(like.dtype, value.dtype if value.dtype.kind in "biu" else _dtypes.float32):
        raise RuntimeError(f"{call}: {name} has dtype {value.dtype}, but {like.dtype} is needed. Convert it first.")
    check_writable(call, like.detach())
    # A copy, since the value may share memory with something that is loaded before it.
    return _creation.tensor(value, dtype=like.dtype, device=like.device)

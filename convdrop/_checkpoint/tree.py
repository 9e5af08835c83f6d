"""Between nested Python values, and JSON beside a flat dict of arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop import _host
from convdrop._backend.protocol import Backend
from convdrop._checkpoint.errors import CheckpointError
from convdrop._checkpoint.file import DTYPE_CODES, Arrays
from convdrop._core import foreign
from convdrop._core.arguments import check_rank
from convdrop._random import Generator
from convdrop._tensor import Tensor

# Loading recurses three times for each level, and must stay within Python's limit of 1000.
_MAX_DEPTH = 200


@_host.in_standard_mode
def flatten(call: str, obj: Any) -> tuple[dict[str, Any], Arrays]:
    """Each array is named by its dotted path, so a saved `state_dict` has PyTorch's keys."""
    arrays: Arrays = {}

    def encoded(value: Any, path: tuple[object, ...], is_key: bool = False) -> Any:
        kind = type(value).__name__
        if isinstance(value, Generator):
            value = value.get_state()
        elif callable(getattr(value, "state_dict", None)) and not isinstance(value, type):
            value = value.state_dict()
        elif isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        # A name must be UTF-8, which a key made from a file's name need not be.
        name = ".".join(map(str, path)).encode(errors="backslashreplace").decode()
        shown = name or "the object"
        if len(path) > _MAX_DEPTH:
            raise ValueError(
                f"{call}: {name[:40]}... contains itself, or is over {_MAX_DEPTH} levels deep. Flatten it."
            )
        if is_key and isinstance(value, Mapping | list | np.ndarray):
            raise TypeError(f"{call}: a {kind} in a key, at {shown}, would not load as a key. Use its name.")
        if foreign.is_tensor(value):
            while name in arrays or name in ("", "__metadata__"):
                name += "_"
            arrays[name] = _values(call, shown, value)
            return {"array" if isinstance(value, np.ndarray) else "tensor": name}
        if isinstance(value, Mapping):
            pairs = list(value.items())  # another thread may add one
            return {"dict": [[encoded(key, path, True), encoded(item, (*path, key))] for key, item in pairs]}
        if isinstance(value, list | tuple):
            items = [encoded(item, (*path, at), is_key) for at, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        raise TypeError(
            f"{call}: {shown} is a {type(value).__name__}, which would need pickle. "
            "Store tensors, numbers, strings, and dicts, lists and tuples of them."
        )

    return {"root": encoded(obj, ())}, arrays


def _values(call: str, name: str, value: Any) -> NDArray[Any]:
    if isinstance(value, Tensor):
        return _host.to_numpy(value._array)
    foreign.refuse_masked(call, name, value)
    values = np.asarray(value) if isinstance(value, np.ndarray) else foreign.to_numpy(call, name, value)
    if values.dtype.name not in DTYPE_CODES:
        raise TypeError(
            f"{call}: {name} has dtype {values.dtype}, which safetensors lacks. Store real numbers, or its .tolist()."
        )
    if not isinstance(value, np.ndarray):
        # It will load as a tensor of ours.
        check_rank(call, values.ndim)
        if values.dtype.name in ("uint64", "complex64"):
            foreign.widened(call, name, values)
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


@_host.in_standard_mode
def rebuild(context: str, structure: Any, arrays: Arrays, backend: Backend) -> Any:
    def tensor(name: str) -> Tensor:
        try:
            values = foreign.widened(context, name, arrays[name])
        except TypeError as error:
            raise CheckpointError(str(error)) from None
        return Tensor._of(_host.upload(context, values, values.dtype, backend))

    def decoded(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return tensor(name)
            case {"array": name}:
                return arrays[name]
            case {"dict": pairs}:
                return {decoded(key): decoded(item) for key, item in pairs}
            case {"list": items}:
                return [decoded(item) for item in items]
            case {"tuple": items}:
                return tuple(decoded(item) for item in items)
        return value

    return {name: tensor(name) for name in arrays} if structure is None else decoded(structure["root"])

"""Between nested Python values, and JSON beside a flat dict of arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from convdrop import _dtypes, _host
from convdrop._backend.protocol import Backend
from convdrop._checkpoint.file import Arrays, CheckpointError
from convdrop._random import Generator
from convdrop._tensor import Tensor


def flatten(call: str, obj: Any) -> tuple[dict[str, Any], Arrays]:
    """Each array is named by its dotted path, so a saved `state_dict` has PyTorch's keys."""
    arrays: Arrays = {}

    def encoded(value: Any, path: tuple[object, ...]) -> Any:
        if isinstance(value, Generator):
            value = value.get_state()
        elif hasattr(value, "state_dict"):
            value = value.state_dict()
        elif isinstance(value, np.generic):
            value = value.item()
        name = ".".join(map(str, path))
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor | np.ndarray):
            array = value._array if isinstance(value, Tensor) else _host.share(call, name, value)
            while name in arrays or name in ("", "__metadata__"):
                name += "_"
            arrays[name] = np.asarray(_host.to_numpy(array), order="C")
            return {"tensor" if isinstance(value, Tensor) else "array": name}
        if isinstance(value, Mapping):
            return {"dict": [[encoded(key, path), encoded(item, (*path, key))] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {
                "list" if isinstance(value, list) else "tuple": [
                    encoded(item, (*path, at)) for at, item in enumerate(value)
                ]
            }
        raise TypeError(
            f"{call}: {name or 'the object'} is a {type(value).__name__}, which would need pickle. "
            "Store tensors, numbers, strings, and dicts, lists and tuples of them."
        )

    return {"root": encoded(obj, ())}, arrays


def rebuild(context: str, structure: Any, arrays: Arrays, backend: Backend) -> Any:
    def tensor(name: str) -> Tensor:
        values = arrays[name]
        dtype = _dtypes.supported(values.dtype) or _dtypes.nearest(values.dtype)
        if not np.can_cast(values.dtype, dtype):
            raise CheckpointError(f"{context}: {name} has dtype {values.dtype}, which no tensor can hold.")
        return Tensor._of(_host.upload(context, values, dtype, backend))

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

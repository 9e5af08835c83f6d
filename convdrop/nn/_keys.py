"""Matches a state dict's keys to a module's, and says why they differ."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from convdrop._array import Array
from convdrop._tensor import Tensor


def unwrapped(key: str, children: Mapping[str, Any]) -> str:
    """A key without the levels that PyTorch's `DataParallel` and `torch.compile` add, unless the module has them."""
    *path, name = key.split(".")
    kept = []
    for part in path:
        if part in children or part not in ("module", "_orig_mod"):
            kept.append(part)
            children = getattr(children.get(part), "_modules", {})
    return ".".join([*kept, name])


def missing(own: Mapping[str, Tensor], given: Mapping[Any, Any]) -> list[str]:
    """A weight that is tied to a given one is not missing: safetensors files hold shared memory only once."""
    loaded: defaultdict[int, list[Array]] = defaultdict(list)
    for key, tensor in own.items():
        if key in given:
            loaded[id(tensor._array.storage.owner)].append(tensor._array)
    return [
        key
        for key, tensor in own.items()
        if key not in given
        and not any(_covers(each, tensor._array) for each in loaded[id(tensor._array.storage.owner)])
    ]


def _covers(whole: Array, part: Array) -> bool:
    (low, high), (start, end) = whole.byte_range(), part.byte_range()
    same = (whole.address, whole.shape, whole.strides) == (part.address, part.shape, part.strides)
    without_gaps = high - low == whole.size * whole.dtype.itemsize
    return same or (without_gaps and low <= start and end <= high)


def mismatch(missing: list[str], unexpected: list[str], state: Mapping[Any, Any]) -> str:
    return (
        f"Missing keys: {_some(missing)}. Unexpected keys: {_some(unexpected)}. {_advice(missing, unexpected, state)}"
    )


def _advice(missing: list[str], unexpected: list[str], state: Mapping[Any, Any]) -> str:
    for wanted in missing[:1]:
        for key in unexpected:
            if isinstance(state.get(key), Mapping) and any(str(inner).endswith(wanted) for inner in state[key]):
                return f"The weights are one level down. Pass state[{key!r}]."
            if str(key).endswith(f".{wanted}"):
                return f"The state's keys have the prefix {str(key).removesuffix(wanted)!r}. Remove it."
            if wanted.endswith(f".{key}"):
                return f"The state's keys lack the prefix {wanted.removesuffix(str(key))!r}. Load it into that child."
    return "Check the model, or pass strict=False to load_state_dict."


def _some(keys: list[str]) -> str:
    return ", ".join(map(str, keys[:8])) + f" and {len(keys) - 8} more" * (len(keys) > 8) or "none"

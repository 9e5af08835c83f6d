"""Checkpoints: safetensors files whose metadata holds whatever is not a tensor. See docs/checkpoints.md."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from convdrop import _state
from convdrop._backend import backend_for
from convdrop._checkpoint import file, tree
from convdrop._checkpoint.errors import CheckpointError
from convdrop._random import Generator
from convdrop.nn._module import Module
from convdrop.optim._optimizer import Optimizer
from convdrop.optim.lr_scheduler import LRScheduler

__all__ = ["CheckpointError", "load", "restore", "save"]

Path = str | os.PathLike[str]


def save(obj: Any, f: Path) -> None:
    """Writes tensors, numbers, strings, and dicts, lists and tuples of them. The file is replaced atomically.

    A module, optimiser or schedule stands for its `state_dict()`, and a generator for its `get_state()`.
    PyTorch's are taken too. One state always gives the same bytes.
    """
    file.write("save", f, *tree.flatten("save", obj))


def load(f: Path, map_location: Any = None, *, weights_only: bool = True) -> Any:
    """What `save` was given, with its tensors on the CPU or on `map_location`. Nothing is unpickled.

    Any other safetensors file gives a dict of its tensors.
    """
    if not weights_only:
        raise ValueError("load: weights_only=False would unpickle, which convdrop never does. Leave it out.")
    backend = backend_for("load", map_location)
    return tree.rebuild(f"load: {f}", *file.read("load", f), backend)


def _plan(call: str, target: object, state: Any) -> Callable[[], object]:
    if isinstance(target, Module):
        return target._plan_load(call, state)[0]
    if isinstance(target, Optimizer | LRScheduler | Generator):
        return target._plan_load(call, state)
    raise TypeError(
        f"{call}: a {type(target).__name__} cannot be restored. Pass a module, optimiser, schedule or generator."
    )


def restore(f: Path, /, **targets: Module | Optimizer | LRScheduler | Generator) -> dict[Any, Any]:
    """Loads the named entries of a saved dict into their objects, and returns the other entries.

    If the file is damaged, or any entry is missing or does not fit, none of the objects is changed.
    """
    structure, arrays = file.read("restore", f)
    if structure is None:
        raise CheckpointError(
            f"restore: {f} holds plain tensors, and convdrop.save did not write it. Use load_state_dict(load(f))."
        )
    stored = tree.rebuild(f"restore: {f}", structure, arrays, backend_for("restore", None))
    names = list(stored) if isinstance(stored, Mapping) else []
    if missing := [name for name in targets if name not in names]:
        raise CheckpointError(f"restore: {f} has no entry {', '.join(missing)}. It has {names[:8]}.")
    try:
        writes = [_plan(f"restore of {name} from {f}", target, stored[name]) for name, target in targets.items()]
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(str(error)) from error
    _state.write_whole(lambda: [write() for write in writes])
    return {name: stored[name] for name in names if name not in targets}

"""Makes a module's calls enter the routed scope, and keeps its copies and its new parts that way.

Pickles of converted models name `_Entry`, `_Replicator` and `_rebuilt` in this module.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch

from convdrop._core.arguments import flag
from convdrop.torch import _compat
from convdrop.torch._modules.entries import Entry, run_for, strictness
from convdrop.torch._modules.methods import INITIALISER, is_own_callable, methods_of

Model = TypeVar("Model", bound=torch.nn.Module)

_Entry = Entry


def convert(model: Model, *, strict: bool = False) -> Model:
    """Makes each method of `model` and its submodules run as if under `enabled()`. It changes `model`, and returns it.

    Classes, parameters, buffers and hooks stay the objects that they were. With `strict`, an operation that stays in
    PyTorch and may change bits raises `UncoveredError` when the model is called.
    """
    strict = flag("convert", "strict", strict)
    if not isinstance(model, torch.nn.Module):
        way_out = "Decorate a plain function with @convdrop.torch.enabled()."
        if isinstance(model, torch.export.ExportedProgram):
            way_out = "Pass its .module()."
        raise TypeError(f"convert: model is a {type(model).__name__}, not a torch.nn.Module. {way_out}")
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"convert: {name or 'the model'} is TorchScript, whose calls cannot be routed. "
                "Pass the Python module that it was made from."
            )
    for module in modules.values():
        _route(module, strict)
    return model


def _route(module: torch.nn.Module, strict: bool) -> None:
    kind, attributes = type(module), vars(module)
    own = _unconverted(attributes)
    for name in attributes.keys() - own.keys():
        del attributes[name]
    for name in {*methods_of(kind), *[name for name, value in own.items() if is_own_callable(value)]}:
        if name not in own or callable(own[name]):
            attributes[name] = Entry(module, name, strict and not INITIALISER.fullmatch(name), own.get(name))
    attributes["__reduce_ex__"] = _Reducer(module, "__reduce_ex__", strict)
    for name in (_compat.REPLICATE, "__deepcopy__"):
        if hasattr(kind, name):
            attributes[name] = _Copier(module, name, strict)
    if hasattr(kind, "__copy__") and not hasattr(kind.__copy__, "converts"):
        _convert_shallow_copies(kind)


def _unconverted(attributes: dict[Any, Any]) -> dict[Any, Any]:
    """A module's `__dict__` without what `_route` put there."""
    plain = {}
    for name, value in attributes.items():
        if isinstance(value, Entry) and vars(value).get("name", name) == name:
            if (inner := vars(value).get("inner")) is not None:
                plain[name] = inner
        elif not isinstance(value, _Copier | _Replicator | _StateSetter):
            plain[name] = value
    return plain


def _route_the_rest(model: torch.nn.Module, strict: bool) -> None:
    for module in model.modules():
        if strictness(module) is None and not isinstance(module, torch.jit.ScriptModule):
            _route(module, strict)


# Copies. Each way of making one either copies the entries, which then call the original, or drops them.


class _Copier:
    """Stands in a module's `__dict__` for a method that returns a copy."""

    def __init__(self, module: torch.nn.Module, name: str, strict: bool) -> None:
        self.module, self.name, self.strict = module, name, strict

    def __call__(self, *arguments: Any) -> Any:
        return _converted(getattr(type(self.module), self.name)(self.module, *arguments), self.strict)


def _converted(duplicate: Any, strict: bool) -> Any:
    if isinstance(duplicate, torch.nn.Module):
        _route(duplicate, strict)
        _route_the_rest(duplicate, strict)
    return duplicate


def _convert_shallow_copies(kind: Any) -> None:
    """Unlike the other ways to copy, this one is looked up in the class."""
    original = kind.__copy__

    @wraps(original)
    def __copy__(self: torch.nn.Module) -> Any:
        strict = strictness(self)
        return original(self) if strict is None else _converted(original(self), strict)

    __copy__.converts = True  # type: ignore[attr-defined]
    kind.__copy__ = __copy__


class _Reducer(_Copier):
    """For `pickle`, `copy` and `deepcopy`: they take the plain module, and convert it as they rebuild it."""

    def __call__(self, *protocol: Any) -> Any:
        reduced: Any = type(self.module).__reduce_ex__(self.module, *protocol)
        function, *rest = reduced
        arguments, *state = map(self._plain, rest)
        has_state = bool(state) and state[0] is not None
        return _rebuilt, (self.strict, has_state, function, *map(self._plain, arguments)), *state

    @staticmethod
    def _plain(value: Any) -> Any:
        return _unconverted(value) if type(value) is dict else value


def _rebuilt(strict: bool, has_state: bool, function: Callable[..., Any], *arguments: Any) -> Any:
    module = function(*arguments)
    if not has_state:
        return _converted(module, strict)
    vars(module)["__setstate__"] = _StateSetter(module, strict)
    return module


class _StateSetter:
    """Stands once in the `__dict__` of a module that is being rebuilt."""

    def __init__(self, module: torch.nn.Module, strict: bool) -> None:
        self.module, self.strict = module, strict

    def __call__(self, state: Any) -> None:
        del vars(self.module)["__setstate__"]
        self.module.__setstate__(state)  # type: ignore[no-untyped-call]
        _route(self.module, self.strict)


class _Replicator:
    """Is found in pickles that have entries for `forward` alone, and has the other methods routed as they load."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(state["module"])["__setstate__"] = _StateSetter(state["module"], state["strict"])


# Parts that are added later, such as a new head or a parametrisation, and graph modules that are made from a model.


def _adopt(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    strict = strictness(parent)
    if strict is not None and child is not None:
        _route_the_rest(child, strict)


def _trace(root: object, trace: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    if isinstance(root, torch.nn.Module) and strictness(root) is None:
        tracer = arguments[0]
        for name, module in root.named_modules():
            if strictness(module) is not None and not _stays_whole(tracer, root, name):
                raise NotImplementedError(
                    f"symbolic_trace: {name} is converted and the model around it is not, so its calls would leave "
                    "convdrop. Convert the whole model, or convert the traced one."
                )
    # What depends on no input is computed now, and becomes a constant.
    return run_for(root, trace, *arguments, **options)


def _stays_whole(tracer: torch.fx.Tracer, root: torch.nn.Module, name: str) -> bool:
    paths = [".".join(name.split(".")[:depth]) for depth in range(1, name.count(".") + 2)]
    return any(tracer.is_leaf_module(root.get_submodule(path), path) for path in paths)


def _follow_root(graph_module: torch.nn.Module, root: object) -> None:
    strict = strictness(root)
    if strict is not None:
        _converted(graph_module, strict)


torch.nn.modules.module.register_module_module_registration_hook(_adopt)
_compat.wrap_weight_hooks(run_for)
_compat.wrap_graph_building(_trace, _follow_root)

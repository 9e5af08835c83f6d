"""Makes a module's calls enter the routed scope."""

from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from convdrop._arguments import flag
from convdrop.torch._scope import Scope, is_in_scope

Model = TypeVar("Model", bound=torch.nn.Module)

# The second runs the hooks, which may compute a weight.
_ENTRIES = ("forward", "_call_impl")
_REPLICATE = "_replicate_for_data_parallel"


class _Entry:
    """Stands in a module's `__dict__` for one of its methods. Unlike a closure, it follows a deepcopy or a pickle."""

    def __init__(self, module: torch.nn.Module, name: str, strict: bool, inner: Callable[..., Any] | None) -> None:
        self.module, self.name, self.strict, self.inner = module, name, strict, inner

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect.signature` see the method's own arguments."""
        return self.inner or MethodType(getattr(type(self.module), self.name), self.module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__code__", "__name__", "__qualname__"):
            raise AttributeError(
                f"a converted module's method has no {name}. For TorchScript, use an unconverted model."
            )
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if not is_compiling() and self.inner is None and is_in_scope(self.strict):
            return getattr(type(self.module), self.name)(self.module, *arguments, **options)
        return self._enter(*arguments, **options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, /, *arguments: Any, **options: Any) -> Any:
        with Scope(self.strict, None):
            return self.__wrapped__(*arguments, **options)


class _Replicator:
    """DataParallel copies a module's `__dict__`, which would leave the replica calling the original."""

    def __init__(self, module: torch.nn.Module, strict: bool) -> None:
        self.module, self.strict = module, strict

    def __call__(self) -> torch.nn.Module:
        replica: torch.nn.Module = getattr(type(self.module), _REPLICATE)(self.module)
        _route(replica, self.strict)
        return replica


def _route(module: torch.nn.Module, strict: bool) -> None:
    attributes = vars(module)
    for name in _ENTRIES:
        own = attributes.get(name)
        attributes[name] = _Entry(module, name, strict, own.inner if isinstance(own, _Entry) else own)
    attributes[_REPLICATE] = _Replicator(module, strict)


def convert(model: Model, *, strict: bool = False) -> Model:
    """Makes `model` and each of its submodules run as if under `enabled()`. It changes `model`, and returns it.

    Classes, parameters, buffers and hooks stay the objects that they were. With `strict`, an operation that stays in
    PyTorch and may change bits raises `UncoveredError` when the model is called.
    """
    strict = flag("convert", "strict", strict)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"convert: model is a {type(model).__name__}, not a torch.nn.Module. "
            "Decorate a plain function with @convdrop.torch.enabled()."
        )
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

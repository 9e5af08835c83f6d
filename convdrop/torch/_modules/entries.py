"""What stands in a converted module, or in its class, for a method or a property."""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from convdrop.torch._compat import CALL_WITH_HOOKS, is_exporting
from convdrop.torch._scope import in_steps, method_in_scope, run_in_scope
from convdrop.torch._suspended import SUSPENDED

# TorchScript takes a `forward` that has more than these for a function, and would compile the unrouted one.
_FORWARD_ATTRIBUTES = ("__code__", "__name__", "__qualname__")


class Entry:
    """Stands in a module's `__dict__` for one of its methods. Unlike a closure, it follows a deepcopy or a pickle.

    `inner` is what the `__dict__` held under that name, if anything.
    """

    # False for a static method and the like.
    takes_self = True

    def __init__(self, module: torch.nn.Module, name: str, strict: bool, inner: Callable[..., Any] | None) -> None:
        self.module, self.name, self.strict, self.inner = module, name, strict, inner
        if inner is not None or not inspect.isfunction(inspect.getattr_static(type(module), name, None)):
            self.takes_self = False

    @property
    def __wrapped__(self) -> Any:
        """Lets `inspect.signature` see the method's own arguments."""
        kind = type(self.module)
        if self.inner is not None:
            return self.inner
        if self.takes_self:
            return MethodType(getattr(kind, self.name), self.module)
        return inspect.getattr_static(kind, self.name).__get__(self.module, kind)

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.__wrapped__.__doc__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        is_hidden = name not in _FORWARD_ATTRIBUTES and vars(self).get("name", "forward") == "forward"
        if is_hidden or name in ("__deepcopy__", "__setstate__"):
            raise AttributeError(
                f"a converted module's method has no {name}. For TorchScript, use an unconverted model."
            )
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        method = None if is_dynamo_compiling() else method_in_scope(self)
        if method is not None:
            result = method(*arguments, **options)
        elif not is_exporting():
            return self._enter(*arguments, **options)
        elif not self.takes_self:
            return self.__wrapped__(*arguments, **options)
        else:
            result = getattr(type(self.module), self.name)(self.module, *arguments, **options)
        return in_steps(self.strict, None, result) if type(result) in SUSPENDED else result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, /, *arguments: Any, **options: Any) -> Any:
        return run_in_scope(self.strict, None, self.__wrapped__, *arguments, **options)


def strictness(module: object) -> bool | None:
    """None if it is not a converted module."""
    entry = getattr(module, "__dict__", {}).get(CALL_WITH_HOOKS)
    return vars(entry).get("strict") if isinstance(entry, Entry) else None


def run_for(module: object, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Runs a function as one of the module's methods would: routed only if the module is converted."""
    strict = strictness(module)
    if strict is None or is_exporting():
        return function(*arguments, **options)
    return run_in_scope(strict, None, function, *arguments, **options)


# Python looks for properties and special methods in the class. These stand there, and only affect converted instances.


class RoutedProperty(property):
    def __get__(self, instance: Any, owner: type | None = None, /) -> Any:
        return self if instance is None else run_for(instance, super().__get__, instance, owner)

    def __set__(self, instance: Any, value: Any, /) -> None:
        run_for(instance, super().__set__, instance, value)


class RoutedCachedProperty:
    def __init__(self, descriptor: Any) -> None:
        self._descriptor = descriptor

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return run_for(instance, self._descriptor.__get__, instance, owner)


class RoutedSpecialMethod:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        method = self._function.__get__(instance, owner)
        return method if strictness(instance) is None else partial(run_for, instance, method)

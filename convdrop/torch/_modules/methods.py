"""Which of a module's attributes run its own code, and so are routed by `convert`."""

import inspect
import re
from functools import cached_property, partial, partialmethod, singledispatchmethod
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from convdrop.torch._compat import CALL_WITH_HOOKS
from convdrop.torch._modules.entries import RoutedCachedProperty, RoutedProperty, RoutedSpecialMethod

_SPECIAL = re.compile(r"__\w+__")
# These manage the object, and compute nothing.
_HOUSEKEEPING = {"__copy__", "__deepcopy__", "__del__", "__getnewargs__", "__getnewargs_ex__", "__len__"}
# Initialisation is outside the promise, so `strict` lets these draw PyTorch's random numbers.
INITIALISER = re.compile(r"_*(reset_parameters|init(ialize)?_(weights?|parameters))")

_known: WeakKeyDictionary[type, list[str]] = WeakKeyDictionary()


def _is_pytorchs(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("torch", "builtins")


def _attributes(kind: type) -> dict[str, tuple[type, Any]]:
    """Each attribute of a class, with the class that it comes from."""
    return {name: (owner, value) for owner in reversed(kind.__mro__) for name, value in vars(owner).items()}


def _is_method(value: object) -> bool:
    """A function, or a wrapper of one such as `lru_cache` makes."""
    if isinstance(value, classmethod | partialmethod | singledispatchmethod):
        return True
    return callable(value) and hasattr(type(value), "__get__") and not inspect.isclass(value)


def methods_of(kind: type) -> list[str]:
    """Not special methods, nor PyTorch's own forms of those that every module has."""
    if kind not in _known:
        _known[kind] = [
            name
            for name, (owner, value) in _attributes(kind).items()
            if name in ("forward", CALL_WITH_HOOKS)
            or (
                _is_method(value)
                and not _SPECIAL.fullmatch(name)
                and not (_is_pytorchs(owner) and hasattr(torch.nn.Module, name))
            )
        ]
        _route_in_the_class(kind)
    return _known[kind]


def _route_in_the_class(kind: type) -> None:
    for name, (owner, value) in _attributes(kind).items():
        stand_in: object
        if type(value) is property:
            stand_in = RoutedProperty(value.fget, value.fset, value.fdel, value.__doc__)
        elif isinstance(value, cached_property):
            stand_in = RoutedCachedProperty(value)
        elif type(value) is FunctionType and _SPECIAL.fullmatch(name) and _may_compute(name):
            stand_in = RoutedSpecialMethod(value)
        else:
            continue
        # A mixin may be a base of classes that are no modules.
        holder = owner if issubclass(owner, torch.nn.Module) else kind
        if not _is_pytorchs(owner) and not _is_pytorchs(holder):
            setattr(holder, name, stand_in)


def _may_compute(special: str) -> bool:
    return special == "__call__" or not (special in _HOUSEKEEPING or hasattr(torch.nn.Module, special))


def is_own_callable(value: object) -> bool:
    """Whether an attribute of an instance may reach the module without going through its entries."""
    if isinstance(value, MethodType):
        return isinstance(value.__self__, torch.nn.Module)
    if isinstance(value, partial):
        return not inspect.isclass(value.func)
    return type(value) is FunctionType and bool(value.__closure__) and value.__module__ != "torch.nn.functional"

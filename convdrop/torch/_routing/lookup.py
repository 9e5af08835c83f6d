"""Finds what to do with one of PyTorch's functions, or with the ATen operator of the same name."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch

from convdrop.torch import _compat
from convdrop.torch._calls.route import Route
from convdrop.torch._rewrites.registry import REWRITES
from convdrop.torch._table.routes import NAMESPACES, ROUTES


class Handler(NamedTuple):
    name: str
    route: Route | None
    # Tried if the route declines.
    rewrite: Callable[..., Any] | None


DIFFERENTIATE = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# Outside torch.nn, the Python functions that lead to native ones.
_WRAPPERS = {torch.cdist, torch.einsum, torch.norm, torch.stft, torch.tensordot}
_WRAPPERS |= {torch.Tensor.norm, torch.Tensor.stft, torch.Tensor.istft}
_INITIALISERS = {name: each for name, each in vars(torch.nn.init).items() if type(each) is FunctionType}


def unpatched(function: Any) -> Any:
    """An initialiser names itself to a mode by its global, where transformers may have put a wrapper that calls it."""
    name = function.__name__
    return _INITIALISERS.get(name, function) if vars(torch.nn.init).get(name) is function else function


def calls_natives(function: Any) -> bool:
    """Whether it is written in Python, and checks its arguments before it calls the native functions of the table."""
    return type(function) is FunctionType and (
        unpatched(function).__module__ in ("torch.nn.functional", "torch.nn.init") or function in _WRAPPERS
    )


_NAMED = [
    *ROUTES,
    torch.linalg.qr,
    *[getattr(each, name) for name in REWRITES for each in NAMESPACES if hasattr(each, name)],
]
_FUNCTIONS = [each for each in _NAMED if not calls_natives(each)]
_BY_FUNCTION: dict[Any, Handler | None] = {
    each: Handler(each.__name__, ROUTES.get(each), REWRITES.get(each.__name__)) for each in _FUNCTIONS
}
HANDLED = frozenset(_BY_FUNCTION)
_BY_NAME = {
    **{f"aten::{name}": Handler(name, None, rewrite) for name, rewrite in REWRITES.items()},
    **{f"aten::{each.name}": each for each in _BY_FUNCTION.values() if each is not None},
}


def handler_of(function: Any) -> Handler | None:
    handler = _BY_FUNCTION.get(function)
    if handler is None and isinstance(function, _compat.ATEN_TYPES):
        return _BY_NAME.get(_compat.name_of(function))
    return handler

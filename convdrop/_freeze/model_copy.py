"""The frozen model's own copy of a module or function.

`deepcopy` shares functions, and so whatever they refer to. Here one that leads to a module or a tensor is copied too.
"""

import copy
import io
import sys
import threading
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import ref

from convdrop._freeze.attributes import attributes_of, contents_of, slots_of
from convdrop._freeze.library import Library
from convdrop._freeze.relinking import Twins, relink, relinked
from convdrop._freeze.watch import Refusal

_LIBRARIES = frozenset(["convdrop", "numpy", "torch", *sys.stdlib_module_names]) - {"__main__", "test"}
_SHARED = (type, ModuleType, io.IOBase, type(threading.Lock()), type(threading.RLock()))
# The standard library's objects whose attributes are the user's own values.
_CONTAINERS = (SimpleNamespace, ChainMap, UserDict, UserList)
_CACHED_FUNCTION = type(lru_cache(len))


class Shared:
    """An object that never changes, so that a copy of a model may share it."""

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self


class ModelCopy(NamedTuple):
    model: Callable[..., Any]
    # Everything that was made for the copy.
    parts: list[Any]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """Those that it names. A wrapper's `__module__` is that of what it wraps, so that says nothing."""
    known = function.__globals__
    if str(known.get("__name__")).partition(".")[0] in _LIBRARIES:
        return {}
    return {name: known[name] for name in _names_in(function.__code__) if name in known}


def _attribute_values(value: object) -> list[Any]:
    return [*(attributes_of(value) or {}).values(), *slots_of(value).values()]


def _referents(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        defaults = value.__defaults__, value.__kwdefaults__
        return [*(value.__closure__ or ()), *defaults, *_globals_of(value).values()]
    if isinstance(value, CellType):
        return contents_of(value)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, BuiltinMethodType):
        return [value.__self__]
    if type(value) is _CACHED_FUNCTION and isinstance(value.__wrapped__, MethodType):
        return [value.__wrapped__]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, dict):
        return [*value.values(), *_attribute_values(value)]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [*value, *_attribute_values(value)]
    if isinstance(value, (*_SHARED, Shared)):
        return ()
    if type(value).__module__.partition(".")[0] in sys.stdlib_module_names and not isinstance(value, _CONTAINERS):
        return ()
    return _attribute_values(value)


def _survey(root: object, library: Library) -> tuple[dict[int, Any], set[int]]:
    """All that `root` reaches, and which of those lead to a module or to weights."""
    reached, pending = {id(root): root}, [root]
    referrers: dict[int, list[int]] = {}
    while pending:
        value = pending.pop()
        if type(value) is ref:
            # What only a weak reference leads to is no part of the model.
            referrers.setdefault(id(value()), []).append(id(value))
        for each in () if isinstance(value, library.tensor) else _referents(value):
            if each is not None and type(each) not in (bool, int, float, str):
                referrers.setdefault(id(each), []).append(id(value))
                if id(each) not in reached:
                    reached[id(each)] = each
                    pending.append(each)
    ends = [key for key, value in reached.items() if library.is_input(value) or isinstance(value, library.module)]
    holders = set(ends)
    while ends:
        fresh = set(referrers.get(ends.pop(), ())) - holders
        holders |= fresh
        ends += fresh
    return reached, holders


def _check_modules(library: Library, model: object, modules: Sequence[Any]) -> None:
    for module in modules:
        library.check_module(module)
    owner: Any = getattr(model, "__self__", model)
    paths = {id(each): path for path, each in owner.named_modules()} if hasattr(owner, "named_modules") else {}
    # A library may wrap a function in a module without weights, which the model's `eval()` does not reach.
    training = [
        each
        for each in filter(library.is_training, modules)
        if id(each) in paths or any(True for _ in chain(each.parameters(), each.buffers()))
    ]
    if training:
        first = min(training, key=lambda each: len(paths.get(id(each), "")))
        name = f"{paths[id(first)]} ({type(first).__name__})" if paths.get(id(first)) else type(first).__name__
        raise ValueError(
            f"{library.call}: {name} is in training mode, and freezing is for inference. Call .eval() first."
        )


def _add_bare_functions(functions: Sequence[FunctionType], twins: Twins) -> list[dict[str, Any]]:
    """Gives each a twin, with empty cells and no defaults, since what those hold may lead back to it.

    The result is the twins' own globals.
    """
    twins.update({id(cell): CellType() for function in functions for cell in function.__closure__ or ()})
    scopes = {id(each.__globals__): dict(each.__globals__) for each in functions if _globals_of(each)}
    for function in functions:
        scope = scopes.get(id(function.__globals__), function.__globals__)
        closure = tuple([twins[id(cell)] for cell in function.__closure__ or ()])
        twins[id(function)] = FunctionType(function.__code__, scope, function.__name__, None, closure)
        twins[id(function)].__dict__.update(vars(function))
    return list(scopes.values())


def _fill_function(twin: FunctionType, function: FunctionType, held: Callable[[Any], Any]) -> None:
    for own, cell in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        for value in contents_of(cell):
            own.cell_contents = held(value)
    twin.__defaults__, twin.__kwdefaults__ = held(function.__defaults__), held(function.__kwdefaults__)
    twin.__globals__.update({name: held(value) for name, value in _globals_of(function).items()})


def _add_links(holders: Iterable[Any], twins: Twins, held: Callable[[Any], Any]) -> None:
    """Gives twins to the other things that `deepcopy` shares."""
    for value in holders:
        if type(value) is ref:
            twins[id(value)] = ref(held(value()))
        elif type(value) is BuiltinMethodType:
            twins[id(value)] = getattr(held(value.__self__), value.__name__)
        elif type(value) is _CACHED_FUNCTION:
            twins[id(value)] = lru_cache(**value.cache_parameters())(held(value.__wrapped__))


def copy_model(library: Library, model: Callable[..., Any]) -> ModelCopy:
    reached, holders = _survey(model, library)
    _check_modules(library, model, [each for each in reached.values() if isinstance(each, library.module)])
    memo: dict[int, Any] = {key: value for key, value in reached.items() if isinstance(value, _SHARED)}
    functions = [
        each for key, each in reached.items() if type(each) is FunctionType and (key in holders or each is model)
    ]
    twins: Twins = {}
    scopes = _add_bare_functions(functions, twins)

    def held(value: Any) -> Any:
        return relinked(copy.deepcopy(value, memo), twins) if id(value) in holders else value

    try:
        library.copy_weights([each for each in reached.values() if isinstance(each, library.tensor)], memo)
        _add_links([value for key, value in reached.items() if key in holders], twins, held)
        for function in functions:
            _fill_function(twins[id(function)], function, held)
        duplicate = relinked(copy.deepcopy(model, memo), twins)
    except Refusal:
        raise
    except (TypeError, RuntimeError, copy.Error) as error:
        raise TypeError(
            f"{library.call}: the model cannot be copied ({error}). Remove that part, or give its class a __deepcopy__."
        ) from error
    # Under its own id, the memo keeps the originals alive. A class's `__deepcopy__` may share some of those.
    parts = [value for key, value in memo.items() if key != id(memo) and id(value) not in reached]
    for part in parts if twins else ():
        relink(part, twins)
    return ModelCopy(duplicate, [*parts, *twins.values(), *scopes])

"""The base class of layers and models."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from textwrap import indent
from typing import Any, NamedTuple, Self

from convdrop import _state
from convdrop._core import dtypes
from convdrop._core.arguments import flag
from convdrop._graph.mode import no_grad
from convdrop._tensor import MemoryFormat, Tensor, cuda_name, destination
from convdrop.nn import _keys
from convdrop.nn.parameter import Parameter

_REGISTRIES = ("_parameters", "_buffers", "_modules")


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` found on one side only."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Holds parameters, buffers and other modules. Subclass it, assign those in `__init__`, and define `forward`."""

    training: bool
    forward: Callable[..., Any]
    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _unsaved_buffers: set[str]

    def __init__(self) -> None:
        vars(self).update(training=True, _parameters={}, _buffers={}, _modules={}, _unsaved_buffers=set())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    # Attributes

    def __getattr__(self, name: str) -> Any:
        own = vars(self)
        for registry in _REGISTRIES:
            if name in own.get(registry, ()):
                return own[registry][name]
        if self._is_computed(name):
            return self._modules["parametrizations"]._modules[name]()
        advice = " Define it in the subclass." * (name == "forward")
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{advice}")

    def _is_computed(self, name: str) -> bool:
        computed = vars(self).get("_modules", {}).get("parametrizations")
        return computed is not None and name in computed._modules

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if self._is_computed(name):
            raise AttributeError(
                f"{type(self).__name__}: {name} is computed. Set the tensors of parametrizations.{name}."
            )
        held = next((registry for registry in _REGISTRIES if name in own.get(registry, ())), None)
        wanted = "_parameters" if isinstance(value, Parameter) else "_modules" if isinstance(value, Module) else held
        if wanted is None:
            object.__setattr__(self, name, value)
            return
        if wanted != held and "_modules" in own and (held or name in own):
            delattr(self, name)
        self._register("assignment", wanted, name, value)

    def __delattr__(self, name: str) -> None:
        for registry in _REGISTRIES:
            if name in vars(self).get(registry, ()):
                del vars(self)[registry][name]
                self._unsaved_buffers.discard(name)
                return
        object.__delattr__(self, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for registry in _REGISTRIES for name in vars(self).get(registry, ()))]

    def _register(self, call: str, registry: str, name: str, value: object) -> None:
        start = f"{call}: {type(self).__name__}.{name}"
        kind = {"_parameters": Parameter, "_buffers": Tensor}.get(registry, Module)
        if registry not in vars(self):
            raise AttributeError(f"{start} is set before Module.__init__ has run. Call super().__init__() first.")
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{start} must be a {kind.__name__} or None, not a {type(value).__name__}.")
        if not name or "." in name or (name not in vars(self)[registry] and hasattr(self, name)):
            raise KeyError(f"{start} is taken, empty or has a dot. Choose another name.")
        vars(self)[registry][name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Adds a parameter, or keeps its place with None."""
        self._register("register_parameter", "_parameters", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds a tensor that moves with the module but is not learned. `state_dict` has the persistent ones."""
        self._register("register_buffer", "_buffers", name, tensor)
        (self._unsaved_buffers.discard if persistent else self._unsaved_buffers.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Adds a child."""
        self._register("add_module", "_modules", name, module)

    # The tree

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct children with their names, each once."""
        return _distinct((name, child) for name, child in self._modules.items() if child is not None)

    def children(self) -> Iterator[Module]:
        """The direct children, each once."""
        return (child for _, child in self.named_children())

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        """This module and all below it, with their dotted names."""
        seen: set[int] = set()

        def walk(name: str, module: Module, path: tuple[int, ...]) -> Iterator[tuple[str, Module]]:
            if id(module) in (seen if remove_duplicate else path):
                return
            seen.add(id(module))
            yield name, module
            for key, child in list(module._modules.items()):
                if child is not None:
                    yield from walk(_joined(name, key), child, (*path, id(module)))

        return walk(prefix, self, ())

    def modules(self) -> Iterator[Module]:
        """This module and all below it, each once."""
        return (module for _, module in self.named_modules())

    def _members(self, registry: str, prefix: str, recurse: bool, distinct: bool) -> Iterator[tuple[str, Any]]:
        modules = self.named_modules(prefix=prefix, remove_duplicate=distinct) if recurse else [(prefix, self)]
        members = (
            (_joined(path, name), member)
            for path, module in modules
            for name, member in vars(module)[registry].items()
            if member is not None
        )
        return _distinct(members) if distinct else members

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted names."""
        return self._members("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, each once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted names."""
        return self._members("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, each once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes

    def train(self, mode: bool = True) -> Self:
        """Sets `training` here and below."""
        self.training = flag("train", "mode", mode)
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `requires_grad` on every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops every parameter's gradient, or fills it with zeros."""
        _state.zero_grads(self.parameters(), set_to_none)

    # Conversion

    def to(
        self,
        *arguments: Any,
        device: Any = None,
        dtype: Any = None,
        non_blocking: bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Self:
        """Moves every parameter and buffer, and converts those that hold floats. Parameters keep their identity."""
        device, dtype = destination("to", arguments, device, dtype)
        if dtype is not None:
            dtypes.check_float("to", "a module", dtype)

        def converted(tensor: Tensor) -> Tensor:
            layout = memory_format if getattr(memory_format, "value", None) in (None, tensor.ndim) else None
            return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None, memory_format=layout)

        with no_grad():
            # Nothing changes until all the memory has been found.
            parameters = [(p, converted(p), None if p.grad is None else converted(p.grad)) for p in self.parameters()]
            buffers = {id(buffer): converted(buffer) for buffer in self.buffers()}
        for parameter, data, grad in parameters:
            parameter.data, parameter.grad = data, grad
        for module in self.modules():
            module._buffers.update({name: buffers.get(id(buffer)) for name, buffer in module._buffers.items()})
        return self

    def cpu(self) -> Self:
        """`to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: int | str | None = None) -> Self:
        """`to("cuda")`, or to the given GPU."""
        return self.to(cuda_name(device))

    def float(self) -> Self:
        """`to(float32)`."""
        return self.to(dtypes.float32)

    def double(self) -> Self:
        """`to(float64)`."""
        return self.to(dtypes.float64)

    # State

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """The parameters and persistent buffers under PyTorch's keys. They share the module's memory."""
        return OrderedDict(
            (prefix + _joined(path, name), tensor if keep_vars else tensor.detach())
            for path, module in self.named_modules(remove_duplicate=False)
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None and name not in module._unsaved_buffers
        )

    def _respell(self, state: dict[str, Any], prefix: str) -> None:
        """Brings this module's entries in an older state dict up to today's keys."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copies in tensors, NumPy arrays or PyTorch tensors. If any does not fit, nothing is changed."""
        write, incompatible = self._plan_load("load_state_dict", state_dict, strict)
        _state.write_whole(write)
        return incompatible

    def _plan_load(
        self, call: str, state_dict: Any, strict: bool = True
    ) -> tuple[Callable[[], None], IncompatibleKeys]:
        given, own = dict(_state.checked_mapping(call, "the state", state_dict)), self.state_dict()
        stored_as = {}
        for key in list(given):
            if isinstance(key, str) and (bare := _keys.unwrapped(key, self._modules)) not in given:
                given[bare], stored_as[bare] = given.pop(key), key
        for path, module in self.named_modules(remove_duplicate=False):
            module._respell(given, f"{path}." if path else "")
        keys = IncompatibleKeys(_keys.missing(own, given), [stored_as.get(key, key) for key in given if key not in own])
        if strict and any(keys):
            raise RuntimeError(
                f"{call}: the state is not that of this {type(self).__name__}. {_keys.mismatch(*keys, state_dict)}"
            )
        pairs = [(tensor, _state.fitted(call, key, given[key], tensor)) for key, tensor in own.items() if key in given]

        def write() -> None:
            for tensor, value in pairs:
                tensor.copy_(value)

        return write, keys

    # Description

    def extra_repr(self) -> str:
        """The arguments that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        lines = [*self.extra_repr().splitlines(), *(f"({name}): {child!r}" for name, child in self._modules.items())]
        body = "\n".join(lines)
        return f"{type(self).__name__}(\n{indent(body, '  ')}\n)" if self._modules else f"{type(self).__name__}({body})"


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    return (pair for pair in pairs if first.setdefault(id(pair[1]), pair) is pair)

"""Modules that hold a list of others."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from convdrop._core.arguments import integer, items
from convdrop.nn._module import Module


class _List(Module):
    def _numbered(self, modules: list[Module]) -> None:
        self._modules.clear()
        self.extend(modules)

    def _key(self, index: int) -> str:
        if not -len(self) <= integer(type(self).__name__, "an index", index) < len(self):
            raise IndexError(f"{type(self).__name__}: index {index} is out of range for {len(self)} modules.")
        return list(self._modules)[index]

    def _slice(self, children: dict[str, Module]) -> Module:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules.values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._slice(dict(list(self._modules.items())[index]))
        return self._modules[self._key(index)]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._key(index), module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._numbered(modules)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def append(self, module: Module) -> Self:
        """Adds a module at the end."""
        number = len(self)
        while str(number) in self._modules:
            number += 1
        self.add_module(str(number), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        """Adds modules at the end."""
        for module in items(type(self).__name__, "modules", modules):
            self.append(module)
        return self

    def insert(self, index: int, module: Module) -> Self:
        """Adds a module before `index`, and numbers them all afresh."""
        index = integer("insert", "index", index)
        modules = list(self.append(module))
        modules.insert(index, modules.pop())
        self._numbered(modules)
        return self


class Sequential(_List):
    """Calls its modules one after another. One dict names them; otherwise they are numbered."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        for name, module in args[0].items() if len(args) == 1 and isinstance(args[0], Mapping) else enumerate(args):
            self.add_module(str(name), module)

    def _slice(self, children: dict[str, Module]) -> Module:
        return Sequential(children)

    def forward(self, input: Any) -> Any:
        """The last module's result."""
        for module in self._modules.values():
            input = module(input)
        return input


class ModuleList(_List):
    """A list whose modules are registered."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _slice(self, children: dict[str, Module]) -> Module:
        return ModuleList(children.values())

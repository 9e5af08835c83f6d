"""The module and the line that an operation comes from."""

import inspect
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from convdrop.torch import _compat
from convdrop.torch._frames import user_line

# Steps of the forward pass whose sites are kept for the backward pass.
_REMEMBERED = 1 << 16


class Site(NamedTuple):
    module: str
    line: str


class Sites:
    def __init__(self) -> None:
        self._paths: WeakKeyDictionary[torch.nn.Module, dict[int, str]] = WeakKeyDictionary()
        self._by_node: dict[int, tuple[str, Site]] = {}

    def here(self, operation: str) -> Site:
        """In the backward pass, it is the site of the operation whose gradient is being computed."""
        node = _compat.current_backward_node()
        if node is not None and (known := self._by_node.get(_compat.number_of(node))):
            forward, (module, line) = known
            site = Site(f"the gradient of {forward}{module and f' in {module}'}", line)
        else:
            frame = inspect.currentframe()
            site = Site(node.name() if node is not None else self._module(frame), user_line(frame))
        # Autograd makes an operation's node just before the operation runs.
        if (number := _compat.latest_node_number()) not in self._by_node:
            if len(self._by_node) == 2 * _REMEMBERED:
                self._by_node = dict(list(self._by_node.items())[_REMEMBERED:])
            self._by_node[number] = operation, site
        return site

    def _module(self, frame: FrameType | None) -> str:
        """The innermost that is running, by its path in the outermost that holds it."""
        running = []
        while frame is not None:
            if frame.f_code.co_name == "forward" and isinstance(module := frame.f_locals.get("self"), torch.nn.Module):
                running.append(module)
            frame = frame.f_back
        for outer in running[:0:-1]:
            if id(running[0]) not in self._paths.get(outer, ()):
                self._paths[outer] = {id(each): path for path, each in outer.named_modules()}
            if path := self._paths[outer].get(id(running[0])):
                return f"{path} ({type(running[0]).__name__})"
        return type(running[0]).__name__ if running else ""

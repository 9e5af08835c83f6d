"""The rewrites by ATen's names, and the ways to add one.

Each function takes the call's arguments, and gives NotImplemented to leave the call as it is.
"""

from collections.abc import Callable
from typing import Any

from convdrop.torch._calls.binding import Arguments, Options, bound
from convdrop.torch._calls.route import is_ours

Rewrite = Callable[..., Any]
# Each takes `inside`, which runs a function under the routing mode, and then the call's arguments and options.
REWRITES: dict[str, Rewrite] = {}


def exact(*names: str) -> Callable[[Rewrite], Rewrite]:
    """For a function that only makes exact calls. It gets the arguments as they were given."""

    def register(function: Rewrite) -> Rewrite:
        for name in names:
            REWRITES[name] = lambda inside, arguments, options: function(*arguments, **options)
        return function

    return register


def add_routed(name: str, function: Rewrite) -> None:
    """For a function whose calls must be routed in their turn. It gets the arguments as they were given."""
    REWRITES[name] = lambda inside, arguments, options: inside(function, arguments, options)


def routed_by_position(name: str) -> Callable[[Rewrite], Rewrite]:
    """For a function of real floats whose calls must be routed in their turn. It gets the arguments by position."""

    def register(function: Rewrite) -> Rewrite:
        def rewrite(inside: Rewrite, arguments: Arguments, options: Options) -> Any:
            call = bound(name, arguments, options)
            return inside(function, *call) if call is not None and is_ours(call[0]) else NotImplemented

        REWRITES[name] = rewrite
        return function

    return register

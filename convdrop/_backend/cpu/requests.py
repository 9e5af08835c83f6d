"""A way for a tool to see the plans that its own thread asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from convdrop._backend.cpu.planner import Plan
from convdrop._backend.protocol import ConvPass
from convdrop._core.geometry import Geometry
from convdrop._native import cache


class Request(NamedTuple):
    primitive: ConvPass
    geometry: Geometry
    plan: Plan


_watched: ContextVar[list[Request] | None] = ContextVar("watched", default=None)


def note(primitive: ConvPass, geometry: Geometry, plan: Plan) -> None:
    seen = _watched.get()
    if seen is not None:
        seen.append(Request(primitive, geometry, plan))


@contextmanager
def watching() -> Iterator[list[Request]]:
    """Gains each distinct request once."""
    seen: list[Request] = []
    token = _watched.set(seen)
    cache.clear()  # a cached call never reaches the planner
    try:
        yield seen
    finally:
        _watched.reset(token)

"""What the backend asks of the planner, and a way for a tool to see its own thread's requests."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from convdrop._backend.cpu.planner import Plan, Tuning, plan_convolution, running_machine
from convdrop._backend.protocol import ConvPass
from convdrop._core.geometry import Geometry
from convdrop._core.layout import Strides
from convdrop._native import cache


class Request(NamedTuple):
    """All that a plan depends on."""

    primitive: ConvPass
    geometry: Geometry
    strides: tuple[Strides, Strides, Strides]
    itemsize: int
    isa: str  # a plan reads it from the runtime, but a cache of plans needs it in the key
    threads: int
    tuning: Tuning
    may_skip: bool

    def plan(self) -> Plan:
        machine = running_machine(self.tuning, self.threads)
        return plan_convolution(self.primitive, self.geometry, self.strides, self.itemsize, machine, self.may_skip)


watched: ContextVar[list[Request] | None] = ContextVar("watched", default=None)


@contextmanager
def watching() -> Iterator[list[Request]]:
    """Gains each distinct request at least once."""
    seen: list[Request] = []
    token = watched.set(seen)
    cache.clear()  # a cached call never reaches the planner
    try:
        yield seen
    finally:
        watched.reset(token)

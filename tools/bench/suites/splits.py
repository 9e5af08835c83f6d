"""How the steps of a call split among threads. Everything here is a count: nothing is timed.

The *cost* of a step is its multiply-adds, and MOVE for each element of its operands. The *span* of a loop is the cost
that its busiest thread gets, if the tasks are dealt out in turn and each of that thread's is as large as the largest.
"""

from collections.abc import Callable, Sequence
from math import ceil, prod
from typing import Any, NamedTuple

from convdrop._backend import Tracing, cache
from convdrop._backend.cpu import requests
from convdrop._backend.cpu.planner import KernelCall
from convdrop._native import runtime, scheduler
from convdrop._native.igemm_weight_grad import CHUNK
from convdrop._program.graph import operands_in

MOVE = 4  # a core with AVX2 does about this many multiply-adds while it reads or writes one element of L3


class Loop(NamedTuple):
    cost: float
    tasks: int
    workers: int
    largest: float  # the share of the cost in the largest task

    @property
    def span(self) -> float:
        return self.cost * min(1, ceil(self.tasks / self.workers) * self.largest)

    @property
    def is_serial(self) -> bool:
        return min(self.tasks, self.workers) == 1


class Split(NamedTuple):
    """One step."""

    name: str
    loops: list[Loop]

    @property
    def cost(self) -> float:
        return sum(loop.cost for loop in self.loops)

    @property
    def span(self) -> float:
        return sum(loop.span for loop in self.loops)

    @property
    def tasks(self) -> int:
        return max(self.loops).tasks


def even(cost: float, tasks: int, workers: int) -> Loop:
    return Loop(cost, tasks, workers, 1 / tasks)


def loops_of(call: KernelCall) -> list[Loop]:
    """In the order in which the runner starts them. Weights that the caller packs alone are a loop of one task."""
    problem, tiling, workers = call.problem, call.tiling, call.scratch.workers
    weights = problem.groups * problem.in_channels * problem.out_channels * problem.taps
    products = problem.positions * weights / prod(axis.phases for axis in problem.axes)
    sources = prod(axis.source_size for axis in problem.axes) * problem.in_channels
    cost = products + MOVE * problem.groups * (sources + problem.positions * problem.out_channels)
    if call.kernel == "gemm":
        repeats, rows, columns = tiling["samples"]["count"] * problem.groups, tiling["rows"], tiling["columns"]
        largest = prod(call.tiles["block"][:2]) / (repeats * rows["size"] * columns["size"])
        return [Loop(cost + MOVE * weights, repeats * rows["blocks"] * columns["blocks"], workers, largest)]
    if "task" in call.tiles:
        # A task is a range on each of these axes.
        sizes = [problem.batch.size * problem.height.size, problem.width.size]
        if call.kernel != "depthwise_nhwc":
            planes = problem.batch.size * (1 if "channels last" in call.traits else problem.groups)
            sizes = [planes, problem.height.size, problem.width.size]
        pairs = list(zip(call.tiles["task"], sizes, strict=True))
        tasks, largest = (
            prod(ceil(size / side) for side, size in pairs),
            prod(min(1, side / size) for side, size in pairs),
        )
        return [even(MOVE * weights, 1, 1), Loop(cost, tasks, workers, largest)]
    share = prod(call.tiles["block"]) * problem.taps / weights
    blocks = tiling["group_blocks"] * tiling["out_blocks"] * tiling.get("channel_blocks", 1)
    if "parts" not in tiling:
        main = Loop(cost, blocks * tiling["boxes"], workers, share * prod(call.tiles["box"]) / problem.positions)
        if tiling["shares_panels"]:
            return [Loop(MOVE * weights, blocks, workers, share), main]
        return [main._replace(cost=cost + MOVE * weights)]
    parts = tiling["parts"]
    if parts == 1:
        return [Loop(cost + MOVE * weights, blocks, workers, share)]
    longest = min(1, ceil(problem.positions / parts / CHUNK) * CHUNK / problem.positions)
    return [Loop(cost, blocks * parts, workers, share * longest), Loop(MOVE * weights * parts, blocks, workers, share)]


class Watcher:
    """A trace that only notes each primitive, with its plan and the loops that it starts."""

    def __init__(self, seen: list[requests.Request]) -> None:
        self.seen = seen
        self.steps: list[tuple[str, int, Sequence[KernelCall], list[tuple[int, int]]]] = []

    def record(self, primitive: Any, arguments: Sequence[Any]) -> None:
        operands = list(operands_in(arguments))
        names = [each for each in arguments[:1] if isinstance(each, str)]
        label = " ".join([primitive.name, *names, *("x".join(map(str, each.shape)) for each in operands[:3])])
        if "rescale" in label:
            operands = operands[:1]  # it reads a row only if that is out of range
        calls = self.seen[-1].plan.calls if self.seen else ()
        self.steps.append((label, sum(prod(each.shape) for each in operands), calls, []))
        scheduler.note_loops(self.steps[-1][-1])
        self.seen.clear()
        cache.clear()  # so that the next convolution is planned, even if it is like this one

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: None


def splits_of(function: Callable[[], object], threads: int) -> list[Split]:
    """Runs the function, with its steps prepared for `threads`.

    A convolution's tasks come from its plan. Any other step is taken to be even tasks, in its loop that has the most.
    """
    with requests.watching() as seen, runtime.ThreadCount(threads), Tracing(watcher := Watcher(seen)):
        try:
            function()
        finally:
            scheduler.note_loops(None)
    found = []
    for name, elements, calls, started in watcher.steps:
        loops = [loop for call in calls for loop in loops_of(call)]
        planned = [(loop.tasks, min(loop.tasks, loop.workers)) for loop in loops if loop.tasks > 1]
        if calls and planned != [(tasks, min(tasks, workers)) for tasks, workers in started if tasks > 1]:
            raise RuntimeError(f"splits_of: {name} started the loops {started}, but its plan reads as {planned}.")
        found.append(Split(name, loops or [even(MOVE * elements, *max(started, default=(1, 1)))]))
    return found

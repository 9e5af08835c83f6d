"""The `Backend` protocol on one CUDA device. Each primitive is planned once for its operands' layouts."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from convdrop._backend.cpu import CpuBackend
from convdrop._backend.cuda.plan import Plan, symbolic
from convdrop._backend.cuda.planners import PLANNERS
from convdrop._backend.cuda.program import CudaProgram, Step
from convdrop._backend.cuda.queue import Queue
from convdrop._backend.protocol import Backend, Memory
from convdrop._native import cache
from convdrop._native.launches import DevicePrimitive, Launches

_KEY_PART_BYTES = 16  # what the cache is charged for each part of a key


class CudaBackend(Backend):
    """Every planner becomes a method. Those that a backend must have are declared, for the type checker."""

    elementwise: DevicePrimitive
    update: DevicePrimitive
    sum: DevicePrimitive
    extreme: DevicePrimitive
    softmax: DevicePrimitive
    layer_norm: DevicePrimitive
    batch_norm: DevicePrimitive
    batch_norm_backward: DevicePrimitive
    pool: DevicePrimitive
    gather: DevicePrimitive
    scatter: DevicePrimitive
    argsort: DevicePrimitive
    conv_forward: DevicePrimitive
    conv_input_grad: DevicePrimitive
    conv_weight_grad: DevicePrimitive
    dropout: DevicePrimitive
    draw: DevicePrimitive

    allocate: Callable[..., Memory]
    is_launch_bound = True

    def __init__(self, index: int) -> None:
        self.queue = Queue(index)
        self.context, self.device = self.queue.context, self.queue.context.device
        self.allocate = self.queue.pool.allocate
        for name in PLANNERS.keys() & vars(Backend):
            # A trace has no node for an update, and records its operators instead.
            twin = None if name == "update" else getattr(CpuBackend, name)
            # A draw's key holds its place in the random stream, which never comes again.
            keeps = twin is None or not twin.random
            setattr(self, name, DevicePrimitive(partial(self._prepare, name, keeps), twin))

    def _prepare(self, name: str, keeps: bool, key: Any, arguments: tuple[Any, ...]) -> Launches | Literal[False]:
        plan, values = Plan(self.queue), list[float]()
        is_declined = PLANNERS[name](plan, *symbolic(arguments, values)) is False
        launches: Launches | Literal[False] = False if is_declined else plan.launches(len(values))
        if keeps and plan.is_reusable:
            cache.keep(key, launches, sys.getsizeof(launches) + _KEY_PART_BYTES * len(key[1]))
        return launches

    def program(self, steps: Sequence[Step], operands: int, arena_bytes: int, kept: object) -> CudaProgram:
        return CudaProgram(self.queue, steps, operands, arena_bytes, kept)

    def upload(self, address: int, host_address: int, size: int) -> None:
        self.queue.copy("HtoD", address, host_address, size)

    def download(self, host_address: int, address: int, size: int) -> None:
        self.queue.copy("DtoH", host_address, address, size)

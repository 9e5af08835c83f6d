"""The CPU backend. Each primitive prepares a step of pyx/ for its operands' layouts, and runs it."""

import ctypes
from collections.abc import Sequence

from convdrop._backend.cpu import conv, ops, planner
from convdrop._backend.protocol import Device, Operand, Statement
from convdrop._native.primitive import active_trace, allocate_in_sight


class CpuBackend:
    allocate = staticmethod(allocate_in_sight)
    is_launch_bound = False

    elementwise = ops.ELEMENTWISE
    sum = ops.SUM
    extreme = ops.EXTREME
    softmax = ops.SOFTMAX
    softmax_with_parts = ops.SOFTMAX_WITH_PARTS
    layer_norm = ops.LAYER_NORM
    batch_norm = ops.BATCH_NORM
    batch_norm_backward = ops.BATCH_NORM_BACKWARD
    normalize_backward = ops.NORMALIZE_BACKWARD
    group_norm = ops.GROUP_NORM
    group_norm_backward = ops.GROUP_NORM_BACKWARD
    layer_norm_backward = ops.LAYER_NORM_BACKWARD
    pool = ops.POOL
    resample = ops.RESAMPLE
    ctc_paths = ops.CTC_PATHS
    gather = ops.GATHER
    scatter = ops.SCATTER
    argsort = ops.ARGSORT
    dropout = ops.DROPOUT
    draw = ops.DRAW

    conv_forward = conv.FORWARD
    conv_input_grad = conv.INPUT_GRAD
    conv_weight_grad = conv.WEIGHT_GRAD
    batched_product = conv.BATCHED_PRODUCT

    def __init__(self) -> None:
        self.device = Device("cpu")

    @property
    def tuning(self) -> planner.Tuning:
        return conv.get_tuning()

    @tuning.setter
    def tuning(self, tuning: planner.Tuning) -> None:
        conv.set_tuning(tuning)

    def update(self, statements: tuple[Statement, ...], rows: Sequence[tuple[Operand, ...]]) -> bool:
        # A program could not check for overlaps, and its passes join the operators anyway.
        return active_trace() is None and ops.UPDATE(statements, rows)

    def upload(self, address: int, host_address: int, size: int) -> None:
        ctypes.memmove(address, host_address, size)

    def download(self, host_address: int, address: int, size: int) -> None:
        ctypes.memmove(host_address, address, size)

"""Whole programs and single operations, under `enable` or in plain PyTorch."""

import torch

import convdrop.torch
from engines.measures import Call, seconds
from workloads import operations, program_operations, programs


class Programs:
    """In plain PyTorch until `route` is called."""

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        convdrop.set_num_threads(threads)

    def route(self, strict: bool) -> None:
        convdrop.torch.enable(strict=strict)

    def seconds_of(self, name: str, full: bool) -> float:
        return seconds(lambda: programs.results_of(name, full))

    def operation_names(self) -> list[str]:
        return list(program_operations.OPERATIONS)

    def operation(self, name: str) -> Call:
        return program_operations.prepared(name)

    # Each of these cases turns routing on or off for itself.
    described, case = staticmethod(operations.described), staticmethod(operations.prepared)

"""Reads what the kernels define from their source, so that no planner has a copy that could drift."""

import re
from functools import cache

from convdrop._backend.cuda import source

_read = cache(source.read)


def constant(file: str, name: str) -> int:
    """The plain integer that the file gives to `name`."""
    (value,) = re.findall(rf"{name} = (\d+)[,;]", _read(file))
    return int(value)


THREADS = constant("common/strided.cu", "kThreads")
SUM_CHUNK, SUM_LANES = constant("contract.h", "kSumChunk"), constant("contract.h", "kSumLanes")
WARP = 32


@cache
def operator_numbers() -> dict[str, int]:
    """The rows of the elementwise table, which gpu/ops/interpreter.cu numbers in the same order."""
    names = re.findall(r"^\s*X\(k\w+, \w+, (\w+),", _read("elementwise.h"), re.MULTILINE)
    return {name: number for number, name in enumerate(names)}


@cache
def light_operators() -> frozenset[str]:
    """The operators that gpu/ops/interpreter.cu runs without a call."""
    definition = _read("ops/interpreter.cu").partition("CONVDROP_LIGHT_OPERATORS")[2].partition("\n\n")[0]
    return frozenset(re.findall(r"X\((\w+)\)", definition))

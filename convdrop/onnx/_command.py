"""`python -m convdrop onnx`."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop._creation import randint, randn
from convdrop._random import Generator
from convdrop.onnx import _file
from convdrop.onnx._errors import InvalidArgument
from convdrop.onnx._interface import Port
from convdrop.onnx._options import CPU, CUDA, RunOptions
from convdrop.onnx._session import InferenceSession
from convdrop.onnx._types import HELD_IN, numpy_dtype

_WARM_UP_RUNS, _TIMED_RUNS = 3, 4


def _given(name: str, path: str) -> NDArray[Any]:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file)
    except ValueError as error:
        raise InvalidArgument(f"--input {name}: {path} cannot be read ({error}). Write it with numpy.save.") from None


def _seeded(port: Port, sizes: Mapping[str, int], generator: Generator) -> NDArray[Any]:
    """Floats are normal. Integers are 0 or 1, which any table has."""
    shape = [size if isinstance(size, int) else sizes.get(str(size), 1) for size in port.shape]
    is_float = HELD_IN[port.elem_type].kind == "f"
    drawn = randn(shape, generator=generator) if is_float else randint(2, shape, generator=generator)
    return drawn.numpy().astype(numpy_dtype(port.elem_type))


def _digest(arrays: Sequence[NDArray[Any]]) -> str:
    """A NaN's sign and payload are outside the contract."""
    digest = hashlib.sha256()
    for array in arrays:
        plain = array.copy()
        if array.dtype.kind not in "biu":
            plain[array != array] = np.nan
        digest.update(f"{array.dtype}{array.shape}".encode() + plain.tobytes())
    return digest.hexdigest()


def _print_ports(path: str) -> list[Port]:
    """It returns the inputs, and lets go of the file before the session reads that."""
    graph = _file.read(path, None).model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [Port(info) for info in graph.input if info.name not in weights]
    for label, ports in (("input:", inputs), ("output:", [Port(info) for info in graph.output])):
        for port in ports:
            print(f"{label:8}{port.name} {port.type} {port.shape if port.has_rank else 'of any shape'}", flush=True)
    return inputs


def report(path: str, seed: int | None, files: Mapping[str, str], sizes: Mapping[str, int], device: str) -> None:
    """It runs the model if there is a seed or a file."""
    inputs = _print_ports(path)
    axes = sorted({size for port in inputs for size in port.shape if isinstance(size, str)})
    if unknown := sorted(sizes.keys() - axes):
        raise InvalidArgument(f"--size names {unknown}, but the inputs' dynamic axes are {axes}.")
    provider = CPU if device == "cpu" else (CUDA, {"device_id": device.partition(":")[2]})
    start = time.perf_counter()
    session = InferenceSession(path, None, [provider])
    print(f"Every operator is supported. Loading took {time.perf_counter() - start:.2f} s.", flush=True)
    if seed is None and not files:
        return
    generator, options, times = Generator(seed or 0), RunOptions(seed=seed or 0), []
    feed = {port.name: _seeded(port, sizes, generator) for port in inputs if port.name not in files}
    feed |= {name: _given(name, file) for name, file in files.items()}
    for _ in range(_WARM_UP_RUNS + _TIMED_RUNS):
        start = time.perf_counter()
        results = session.run(None, feed, options)
        times.append(time.perf_counter() - start)
    first, later = times[0], median(times[_WARM_UP_RUNS:])
    print(f"The first run took {first * 1e3:.1f} ms, and a later one {later * 1e3:.1f} ms.")
    print(f"sha256={_digest(results)}")

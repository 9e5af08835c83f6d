"""Lets a convolution that records no graph skip its Python when it is called again. See pyx/repeats.pyx."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from convdrop._array import Array, Storage
from convdrop._backend import Repeating
from convdrop._backend.protocol import ConvPass, ConvRun
from convdrop._geometry import Geometry
from convdrop._graph.mode import state
from convdrop._graph.variable import Variable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


# A primitive, and what is shaped like the forward pass's input, weight and output.
Convolution = tuple[ConvPass, Variable, Variable, Variable, Geometry]


def repeating(function: Callable[Arguments, tuple[Result, Convolution | None]]) -> Callable[Arguments, Result]:
    """`function` takes a primitive's operands first. If it returns that primitive's own result, it says what ran."""
    return cast(Callable[Arguments, Result], Repeating(function, _run_of, Variable, Array, Storage, state))


def _run_of(which: ConvPass, x: Variable, w: Variable, y: Variable, geometry: Geometry) -> ConvRun | None:
    backend = x._array.storage.backend
    return None if geometry.is_empty else backend.conv_run(which, x._array, w._array, y._array, geometry)

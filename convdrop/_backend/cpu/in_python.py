"""Steps whose work is done by Python code."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec

from convdrop._core.dtypes import DType
from convdrop._core.layout import Shape, Strides
from convdrop._native.step import PythonStep, Step

Arguments = ParamSpec("Arguments")


class Placed(NamedTuple):
    """An operand that does not keep its memory alive."""

    address: int
    shape: Shape
    strides: Strides
    dtype: DType


def _placed(values: Sequence[Any], addresses: Iterator[int]) -> tuple[Any, ...]:
    return tuple(
        [
            _placed(each, addresses)
            if type(each) in (tuple, list)
            else (Placed(next(addresses), each.shape, each.strides, each.dtype) if hasattr(each, "address") else each)
            for each in values
        ]
    )


def in_python(function: Callable[Arguments, object]) -> Callable[Arguments, Step]:
    """A `prepare` whose step calls `function` with the same arguments, on the memory of that run."""

    def prepare(*arguments: Arguments.args, **options: Arguments.kwargs) -> Step:
        numbers = iter(range(1 << 30))
        layouts: Any = _placed(arguments, numbers)
        return PythonStep(lambda *addresses: function(*_placed(layouts, iter(addresses)), **options), next(numbers))

    return prepare

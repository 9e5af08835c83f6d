"""Generators and coroutines, whose bodies run after the call that made them has returned."""

from collections.abc import AsyncGenerator, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType, coroutine
from typing import Any

SUSPENDED = frozenset([GeneratorType, CoroutineType, AsyncGeneratorType])
# `run(step, *arguments)` calls `step(*arguments)`.
Runner = Callable[..., Any]


def resumed_through(run: Runner, suspended: Any) -> Any:
    """The same kind of object, which takes each step of `suspended` through `run`."""
    wrap: Any = {GeneratorType: _steps, CoroutineType: _awaited, AsyncGeneratorType: _items}[type(suspended)]
    return wrap(run, suspended)


def _steps(run: Runner, suspended: Any) -> Generator[Any, Any, Any]:
    step, sent = suspended.send, None
    while True:
        try:
            value = run(step, sent)
        except StopIteration as stop:
            return stop.value
        try:
            step, sent = suspended.send, (yield value)
        except BaseException as error:
            step, sent = suspended.throw, error


@coroutine
def _awaitable(run: Runner, suspended: Any) -> Generator[Any, Any, Any]:
    return (yield from _steps(run, suspended))


async def _awaited(run: Runner, suspended: Any) -> Any:
    return await _awaitable(run, suspended)


async def _items(run: Runner, suspended: Any) -> AsyncGenerator[Any, Any]:
    step = suspended.asend(None)
    while True:
        try:
            value = await _awaitable(run, step)
        except StopAsyncIteration:
            return
        try:
            step = suspended.asend((yield value))
        except BaseException as error:
            step = suspended.athrow(error)

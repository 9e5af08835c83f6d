"""Checks derivative rules against central differences."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop._core.dtypes import float64
from convdrop._creation import randn, zeros
from convdrop._functions.operands import as_tensors
from convdrop._graph.mode import enable_grad
from convdrop._ops.inplace import check_writable
from convdrop._random import Generator
from convdrop._tensor import Tensor
from convdrop.autograd._gradients import grad


class GradcheckError(RuntimeError):
    """A derivative differs from its finite-difference estimate."""


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _outputs(func: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
    return [
        output for output in _as_tuple(func(*arguments)) if isinstance(output, Tensor) and output.is_floating_point()
    ]


def _flat(values: Sequence[Tensor]) -> NDArray[np.float64]:
    return np.concatenate([value.detach().double().cpu().numpy().ravel() for value in values])


def _varied(call: str, arguments: Sequence[Any]) -> dict[int, Tensor]:
    varied = {at: value for at, value in enumerate(arguments) if isinstance(value, Tensor) and value.requires_grad}
    if not varied:
        raise ValueError(f"{call}: no input requires a gradient. Set requires_grad=True on those to check.")
    for at, value in varied.items():
        check_writable(f"{call}, which nudges input {at} in place", value.detach())
        if value.dtype is not float64:
            warnings.warn(
                f"{call}: input {at} is {value.dtype}, too coarse for differences. Use float64.", stacklevel=4
            )
    return varied


def _analytical(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> NDArray[np.float64]:
    """One row for each output element, and one column for each input element."""
    columns = sum(value.numel() for value in inputs)
    rows = []
    for output in outputs:
        for index in np.ndindex(output.shape):
            if not output.requires_grad:
                rows.append(np.zeros(columns))
                continue
            cotangent = zeros(output.shape, dtype=output.dtype, device=output.device)
            cotangent[index] = 1
            rows.append(_flat(grad(output, inputs, cotangent, retain_graph=True, materialize_grads=True)))
    return np.array(rows).reshape(len(rows), columns)


def _numerical(evaluate: Callable[[], NDArray[np.float64]], value: Tensor, index: tuple[int, ...], eps: float) -> Any:
    element = value.detach()[index]
    original, version = element.item(), value._array.storage.version

    def restore() -> None:
        element.fill_(original)
        value._array.storage.version = version

    try:
        element.fill_(original + eps)
        above = evaluate()
        element.fill_(original - eps)
        slope = (above - evaluate()) / (2 * eps)
        restore()  # not in a `finally`, where Ctrl-C could cut it short
    except BaseException:
        restore()
        raise
    return slope


def _compare(
    call: str, func: Callable[..., Any], arguments: Sequence[Any], eps: float, atol: float, rtol: float
) -> None:
    varied = _varied(call, arguments)
    outputs = _outputs(func, arguments)
    if not outputs:
        raise ValueError(f"{call}: func returned no Tensor. Return one, or a tuple of them.")
    places = [(at, index) for at, output in enumerate(outputs) for index in np.ndindex(output.shape)]
    columns = iter(_analytical(outputs, list(varied.values())).T)
    for at, value in varied.items():
        for index in np.ndindex(value.shape):
            found, expected = next(columns), _numerical(lambda: _flat(_outputs(func, arguments)), value, index, eps)
            wrong = np.flatnonzero(~(np.abs(found - expected) <= atol + rtol * np.abs(expected)))
            if wrong.size:
                (output, place), row = places[wrong[0]], wrong[0]
                raise GradcheckError(
                    f"{call}: the derivative of output {output} at {place} by input {at} at {index} is "
                    f"{found[row]:.9g}, but finite differences give {expected[row]:.9g}. Check the backward rule. "
                    "If func draws random numbers, give it a fresh Generator(seed) on each call."
                )


def _verdict(raise_exception: bool, *check: Any) -> bool:
    try:
        with enable_grad():
            _compare(*check)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Compares the full Jacobian of `func(*inputs)` with central differences, for inputs that require a gradient."""
    return _verdict(raise_exception, "gradcheck", func, _as_tuple(inputs), eps, atol, rtol)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """`gradcheck` of the gradients of `func`, by its inputs and by `grad_outputs` (by default, fixed random ones)."""
    arguments = _as_tuple(inputs)
    varied = list(_varied("gradgradcheck", arguments).values())

    def differentiable(values: Sequence[Any]) -> list[Tensor]:
        return [output for output in _outputs(func, values) if output.requires_grad]

    if grad_outputs is None:
        generator = Generator(0)
        with enable_grad():
            grad_outputs = [
                randn(output.shape, generator=generator, dtype=output.dtype, device=output.device, requires_grad=True)
                for output in as_tensors(
                    "gradgradcheck", "the list of outputs that require a gradient", differentiable(arguments)
                )
            ]

    def gradients(*values: Any) -> tuple[Any, ...]:
        count = len(arguments)
        return grad(differentiable(values[:count]), varied, values[count:], create_graph=True, materialize_grads=True)

    return _verdict(raise_exception, "gradgradcheck", gradients, arguments + _as_tuple(grad_outputs), eps, atol, rtol)

"""The two ways to start a backward pass."""

from collections.abc import Iterable, Sequence
from typing import Any

from convdrop import _engine
from convdrop._creation import zeros
from convdrop._functions.operands import as_tensors
from convdrop._tensor import Tensor

Tensors = Tensor | Iterable[Tensor]
Cotangents = Tensor | Sequence[Tensor | None] | None


def _cotangents(given: Cotangents, count: int) -> list[Any]:
    return [None] * count if given is None else list(given) if isinstance(given, Sequence) else [given]


def backward(
    tensors: Tensors,
    grad_tensors: Cotangents = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Adds the gradients of `tensors` to the `.grad` of every leaf behind them, or only of `inputs`."""
    outputs = as_tensors("backward", "tensors", tensors)
    receivers = None if inputs is None else as_tensors("backward", "inputs", inputs)
    _engine.backward(
        "backward", outputs, _cotangents(grad_tensors, len(outputs)), receivers, retain_graph, create_graph
    )


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Cotangents = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of the outputs for each input. With `create_graph`, the gradients can be differentiated in turn.

    An input that the outputs do not depend on is an error.
    `allow_unused` gives None for it instead, and `materialize_grads` zeros.
    """
    if not only_inputs:
        raise ValueError("grad: only_inputs=False is not supported. Call backward() to fill the leaves' .grad.")
    results, operands = as_tensors("grad", "outputs", outputs), as_tensors("grad", "inputs", inputs)
    cotangents = _cotangents(grad_outputs, len(results))
    found = _engine.gradients("grad", results, cotangents, operands, retain_graph, create_graph)
    for index, operand in enumerate(operands):
        if found[index] is None and materialize_grads:
            found[index] = zeros(operand.shape, dtype=operand.dtype, device=operand.device, requires_grad=create_graph)
        elif found[index] is None and not allow_unused:
            raise RuntimeError(f"grad: the outputs do not depend on input {index}. Pass allow_unused=True to get None.")
    return tuple(found)

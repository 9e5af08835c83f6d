"""Recurrent layers, with PyTorch's order of gates and weights. A sequence's results do not depend on its batch."""

from collections.abc import Sequence
from typing import NamedTuple

from convdrop._core.layout import Shape
from convdrop._functions.shapes import cat, stack
from convdrop._random import Generator
from convdrop._tensor import Tensor
from convdrop.nn._functional.dropout import dropout
from convdrop.nn._functional.linear import linear
from convdrop.nn._functional.recurrent_cells import CELLS, State
from convdrop.nn._functional.recurrent_sweep import sweep


def _check_states(call: str, states: Sequence[Tensor], leading: Shape) -> None:
    for state in states:
        if state.shape[:-1] != leading:
            raise ValueError(
                f"{call}: a hidden state has shape {state.shape}, but this input needs {leading} before the last axis. "
                "Pass a state for each sample."
            )


def cell(
    kind: str, input: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None, *state: Tensor
) -> tuple[Tensor, ...]:
    _check_states(f"{kind}_cell", state, input.shape[:-1])
    return tuple(CELLS[kind].step(linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state))


class Layers(NamedTuple):
    kind: str
    has_biases: bool
    depth: int
    directions: int
    dropout: float  # between layers
    generator: Generator | None


def _one_direction(
    layers: Layers, rows: Tensor, batch_sizes: Sequence[int], first: State, weights: Sequence[Tensor], backwards: bool
) -> tuple[Tensor, State]:
    w_ih, w_hh, *rest = weights
    b_ih, b_hh = rest[:2] if layers.has_biases else (None, None)
    projection = rest[-1] if len(rest) % 2 else None
    return sweep(layers.kind, linear(rows, w_ih, b_ih), batch_sizes, first, (w_hh, b_hh, projection), backwards)


def packed(layers: Layers, batch_sizes: Sequence[int], rows: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """`tensors` are the first states, and then the weights. It gives the output and the last states."""
    state_count = 1 + (layers.kind == "lstm")
    first, weights, lasts = tensors[:state_count], tensors[state_count:], []
    weights_per_sweep = len(weights) // (layers.depth * layers.directions)
    for layer in range(layers.depth):
        if layer and layers.dropout:
            rows = dropout(rows, layers.dropout, generator=layers.generator)
        outputs = []
        for direction in range(layers.directions):
            at = layer * layers.directions + direction
            own = weights[at * weights_per_sweep : (at + 1) * weights_per_sweep]
            output, last = _one_direction(layers, rows, batch_sizes, [h[at] for h in first], own, bool(direction))
            outputs.append(output)
            lasts.append(last)
        rows = cat(outputs, 1)
    return rows, *[stack(part) for part in zip(*lasts, strict=True)]


def padded(layers: Layers, batch_first: bool, input: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    x = input.transpose(0, 1) if batch_first else input
    if not len(x):
        raise ValueError(f"{layers.kind}: input {input.shape} has no steps. Pass at least one.")
    rows, *last = packed(layers, [x.shape[1]] * len(x), x.flatten(0, 1), *tensors)
    output = rows.reshape(*x.shape[:2], rows.shape[1])
    return output.transpose(0, 1) if batch_first else output, *last

"""Recurrent layers, with PyTorch's order of gates and weights. A sequence's results do not depend on its batch."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from convdrop._functions.shapes import cat, stack
from convdrop._random import Generator
from convdrop._tensor import Tensor
from convdrop.nn._functional.dropout import dropout
from convdrop.nn._functional.linear import linear

State = Sequence[Tensor]
# From the products of the input and of the hidden state, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    enters, stays, candidate, leaves = (from_input + from_hidden).chunk(4, -1)
    memory = stays.sigmoid() * state[1] + enters.sigmoid() * candidate.tanh()
    return leaves.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    size = state[0].shape[-1]
    reset, update = (from_input[..., : 2 * size] + from_hidden[..., : 2 * size]).sigmoid().chunk(2, -1)
    candidate = (from_input[..., 2 * size :] + reset * from_hidden[..., 2 * size :]).tanh()
    return [(state[0] - candidate) * update + candidate]


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, state: [(from_input + from_hidden).tanh()],
    "rnn_relu": lambda from_input, from_hidden, state: [(from_input + from_hidden).relu()],
}


def cell(
    kind: str, input: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None, *state: Tensor
) -> tuple[Tensor, ...]:
    return tuple(CELLS[kind](linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state))


class Layers(NamedTuple):
    kind: str
    has_biases: bool
    depth: int
    directions: int
    # Between layers.
    dropout: float
    generator: Generator | None


def _one_direction(
    layers: Layers, rows: Tensor, batch_sizes: Sequence[int], first: State, weights: Sequence[Tensor], backwards: bool
) -> tuple[Tensor, State]:
    """`rows` holds each step's samples in turn, longest first. Those that a step lacks keep their state."""
    w_ih, w_hh, *rest = weights
    b_ih, b_hh, *projection = rest if layers.has_biases else (None, None, *rest)
    products, state, outputs = linear(rows, w_ih, b_ih), first, []
    for end, size in list(zip(accumulate(batch_sizes), batch_sizes, strict=True))[:: -1 if backwards else 1]:
        active = state if size == len(state[0]) else [each[:size] for each in state]
        hidden, *others = CELLS[layers.kind](products[end - size : end], linear(active[0], w_hh, b_hh), active)
        outputs.append(linear(hidden, projection[0]) if projection else hidden)  # type: ignore[arg-type]
        pairs = zip((outputs[-1], *others), state, strict=True)
        state = [new if size == len(old) else cat([new, old[size:]]) for new, old in pairs]
    return cat(outputs[:: -1 if backwards else 1]), state


def packed(layers: Layers, batch_sizes: Sequence[int], rows: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """`tensors` are the first states, and then the weights. It gives the output and the last states."""
    parts = 1 + (layers.kind == "lstm")
    first, weights, lasts = tensors[:parts], tensors[parts:], []
    each = len(weights) // (layers.depth * layers.directions)
    for layer in range(layers.depth):
        if layer and layers.dropout:
            rows = dropout(rows, layers.dropout, generator=layers.generator)
        outputs = []
        for direction in range(layers.directions):
            at = layer * layers.directions + direction
            own = weights[at * each : (at + 1) * each]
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

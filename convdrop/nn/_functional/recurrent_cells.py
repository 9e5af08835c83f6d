"""The recurrent cells, with PyTorch's order of gates, and their derivatives.

Within a step, a cell is elementwise. So its derivative is a few `slopes` for each unit, computed for all steps at once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from convdrop._functions.shapes import cat, stack
from convdrop._tensor import Tensor

# The hidden state, and an LSTM's memory.
State = Sequence[Tensor]


class Pulled(NamedTuple):
    """The gradients of the two products, and what reaches the last part of the earlier state beside them."""

    from_input: Tensor
    from_hidden: Tensor
    direct: Tensor | None


class Cell(NamedTuple):
    # These two take the products of the input and of the hidden state, and the state. Slopes are (rows, count, units).
    step: Callable[[Tensor, Tensor, State], State]
    slopes: Callable[[Tensor, Tensor, State], Tensor]
    # From the slopes, and the gradient of the next state.
    pull: Callable[[Tensor, State], Pulled]


def _lstm_gates(from_input: Tensor, from_hidden: Tensor, state: State) -> tuple[Tensor, ...]:
    enters, stays, candidate, leaves = (from_input + from_hidden).chunk(4, -1)
    enters, stays, candidate = enters.sigmoid(), stays.sigmoid(), candidate.tanh()
    return enters, stays, candidate, leaves.sigmoid(), stays * state[1] + enters * candidate


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    *_, leaves, memory = _lstm_gates(from_input, from_hidden, state)
    return leaves * memory.tanh(), memory


def _lstm_slopes(from_input: Tensor, from_hidden: Tensor, state: State) -> Tensor:
    enters, stays, candidate, leaves, memory = _lstm_gates(from_input, from_hidden, state)
    shown = memory.tanh()
    of_gates = [candidate * _logistic(enters), state[1] * _logistic(stays), enters * _tanh(candidate)]
    return stack([*of_gates, shown * _logistic(leaves), leaves * _tanh(shown), stays], 1)


def _lstm_pull(slopes: Tensor, gradient: State) -> Pulled:
    memory = gradient[1] + gradient[0] * slopes[:, 4]
    gates = cat([(memory.unsqueeze(1) * slopes[:, :3]).flatten(1), gradient[0] * slopes[:, 3]], 1)
    return Pulled(gates, gates, memory * slopes[:, 5])


def _gru_gates(from_input: Tensor, from_hidden: Tensor) -> tuple[Tensor, ...]:
    edge = from_input.shape[-1] // 3 * 2
    reset, update = (from_input[..., :edge] + from_hidden[..., :edge]).sigmoid().chunk(2, -1)
    return reset, update, (from_input[..., edge:] + reset * from_hidden[..., edge:]).tanh(), from_hidden[..., edge:]


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    _, update, candidate, _ = _gru_gates(from_input, from_hidden)
    return [(state[0] - candidate) * update + candidate]


def _gru_slopes(from_input: Tensor, from_hidden: Tensor, state: State) -> Tensor:
    reset, update, candidate, recalled = _gru_gates(from_input, from_hidden)
    new = (1 - update) * _tanh(candidate)
    return stack(
        [new * recalled * _logistic(reset), (state[0] - candidate) * _logistic(update), new * reset, new, update], 1
    )


def _gru_pull(slopes: Tensor, gradient: State) -> Pulled:
    parts = gradient[0].unsqueeze(1) * slopes
    return Pulled(cat([parts[:, :2].flatten(1), parts[:, 3]], 1), parts[:, :3].flatten(1), parts[:, 4])


def _logistic(value: Tensor) -> Tensor:
    """Its slope, from its value."""
    return value * (1 - value)


def _tanh(value: Tensor) -> Tensor:
    return (1 - value) * (1 + value)


def _plain(activation: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]) -> Cell:
    def pull(slopes: Tensor, gradient: State) -> Pulled:
        product = gradient[0] * slopes[:, 0]
        return Pulled(product, product, None)

    return Cell(
        lambda from_input, from_hidden, state: [activation(from_input + from_hidden)],
        lambda from_input, from_hidden, state: slope(activation(from_input + from_hidden)).unsqueeze(1),
        pull,
    )


CELLS = {
    "lstm": Cell(_lstm, _lstm_slopes, _lstm_pull),
    "gru": Cell(_gru, _gru_slopes, _gru_pull),
    "rnn_tanh": _plain(Tensor.tanh, _tanh),
    "rnn_relu": _plain(Tensor.relu, Tensor.sign),
}

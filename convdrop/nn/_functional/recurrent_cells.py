"""The recurrent cells, with PyTorch's order of gates, and their derivatives.

Within a step, a cell is elementwise. So its derivative is a few `slopes` for each unit, computed for all steps at once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from convdrop._functions.shapes import cat, stack
from convdrop._tensor import Tensor

# The hidden state, and an LSTM's cell state.
State = Sequence[Tensor]


class StepGradients(NamedTuple):
    from_input: Tensor  # of the input's product with its weight
    from_hidden: Tensor  # of the hidden state's
    direct: Tensor | None  # of an LSTM's earlier cell state, or what a GRU's earlier state gets through its update gate


class Cell(NamedTuple):
    # These two take the products of the input and of the hidden state, and the state. Slopes are (rows, count, units).
    step: Callable[[Tensor, Tensor, State], State]
    slopes: Callable[[Tensor, Tensor, State], Tensor]
    # From the slopes, and the gradient of the next state.
    backward: Callable[[Tensor, State], StepGradients]


def _lstm_gates(from_input: Tensor, from_hidden: Tensor, state: State) -> tuple[Tensor, ...]:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    input_gate, forget_gate, candidate = input_gate.sigmoid(), forget_gate.sigmoid(), candidate.tanh()
    return input_gate, forget_gate, candidate, output_gate.sigmoid(), forget_gate * state[1] + input_gate * candidate


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    *_, output_gate, cell_state = _lstm_gates(from_input, from_hidden, state)
    return output_gate * cell_state.tanh(), cell_state


def _lstm_slopes(from_input: Tensor, from_hidden: Tensor, state: State) -> Tensor:
    input_gate, forget_gate, candidate, output_gate, cell_state = _lstm_gates(from_input, from_hidden, state)
    squashed = cell_state.tanh()
    slopes = [
        candidate * _sigmoid_slope(input_gate),  # 0 to 2: of the cell state, by the first three gates' sums
        state[1] * _sigmoid_slope(forget_gate),
        input_gate * _tanh_slope(candidate),
        squashed * _sigmoid_slope(output_gate),  # 3: of the hidden state, by the output gate's sum
        output_gate * _tanh_slope(squashed),  # 4: of the hidden state, by the cell state
        forget_gate,  # 5: of the cell state, by the earlier one
    ]
    return stack(slopes, 1)


def _lstm_backward(slopes: Tensor, gradient: State) -> StepGradients:
    cell_state = gradient[1] + gradient[0] * slopes[:, 4]
    gates = cat([(cell_state.unsqueeze(1) * slopes[:, :3]).flatten(1), gradient[0] * slopes[:, 3]], 1)
    return StepGradients(gates, gates, cell_state * slopes[:, 5])


def _gru_gates(from_input: Tensor, from_hidden: Tensor) -> tuple[Tensor, ...]:
    edge = from_input.shape[-1] // 3 * 2
    reset, update = (from_input[..., :edge] + from_hidden[..., :edge]).sigmoid().chunk(2, -1)
    return reset, update, (from_input[..., edge:] + reset * from_hidden[..., edge:]).tanh(), from_hidden[..., edge:]


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    _, update, candidate, _ = _gru_gates(from_input, from_hidden)
    return [(state[0] - candidate) * update + candidate]


def _gru_slopes(from_input: Tensor, from_hidden: Tensor, state: State) -> Tensor:
    reset, update, candidate, hidden_candidate = _gru_gates(from_input, from_hidden)
    new = (1 - update) * _tanh_slope(candidate)
    slopes = [
        new * hidden_candidate * _sigmoid_slope(reset),  # 0 and 1: by the two gates' sums
        (state[0] - candidate) * _sigmoid_slope(update),
        new * reset,  # 2: by the hidden state's share of the candidate
        new,  # 3: by the input's share
        update,  # 4: by the earlier state
    ]
    return stack(slopes, 1)


def _gru_backward(slopes: Tensor, gradient: State) -> StepGradients:
    parts = gradient[0].unsqueeze(1) * slopes
    return StepGradients(cat([parts[:, :2].flatten(1), parts[:, 3]], 1), parts[:, :3].flatten(1), parts[:, 4])


def _sigmoid_slope(value: Tensor) -> Tensor:
    """Like `_tanh_slope`, it takes the function's value, not its argument."""
    return value * (1 - value)


def _tanh_slope(value: Tensor) -> Tensor:
    return (1 - value) * (1 + value)


def _elman_cell(activation: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]) -> Cell:
    def backward(slopes: Tensor, gradient: State) -> StepGradients:
        product = gradient[0] * slopes[:, 0]
        return StepGradients(product, product, None)

    return Cell(
        lambda from_input, from_hidden, state: [activation(from_input + from_hidden)],
        lambda from_input, from_hidden, state: slope(activation(from_input + from_hidden)).unsqueeze(1),
        backward,
    )


CELLS = {
    "lstm": Cell(_lstm_step, _lstm_slopes, _lstm_backward),
    "gru": Cell(_gru_step, _gru_slopes, _gru_backward),
    "rnn_tanh": _elman_cell(Tensor.tanh, _tanh_slope),
    "rnn_relu": _elman_cell(Tensor.relu, Tensor.sign),
}

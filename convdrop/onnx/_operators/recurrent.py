"""RNN, GRU and LSTM. With the default activations, a step has the operations of `nn/_functional/recurrent_cells.py`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from convdrop._functions.arithmetic import where
from convdrop._functions.shapes import stack
from convdrop._tensor import Tensor
from convdrop.nn._functional import activation as native
from convdrop.nn._functional.linear import linear
from convdrop.onnx._operators.activation import hard_sigmoid, softplus, softsign, thresholded_relu
from convdrop.onnx._operators.checks import chosen, require
from convdrop.onnx._operators.table import operator

Activation = Callable[[Tensor], Tensor]
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each with the defaults of the parameters that it takes from `activation_alpha` and `activation_beta`.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "relu": (native.relu, {}),
    "tanh": (native.tanh, {}),
    "sigmoid": (native.sigmoid, {}),
    "softsign": (softsign, {}),
    "softplus": (softplus, {}),
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1, "beta": 0}),
    "leakyrelu": (lambda x, alpha: native.leaky_relu(x, alpha), {"alpha": 0.01}),
    "thresholdedrelu": (thresholded_relu, {"alpha": 1}),
    "scaledtanh": (lambda x, alpha, beta: native.tanh(x * beta) * alpha, {"alpha": 1, "beta": 1}),
    "hardsigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (lambda x, alpha: native.elu(x, alpha), {"alpha": 1}),
}


class _Direction(NamedTuple):
    weight: Tensor  # of the hidden state
    bias: Tensor | None
    peepholes: Tensor | None
    activations: Sequence[Activation]
    # linear_before_reset or input_forget.
    is_variant: bool


def _rnn(own: _Direction, from_input: Tensor, hidden: Tensor) -> Sequence[Tensor]:
    return [own.activations[0](from_input + linear(hidden, own.weight, own.bias))]


def _gru(own: _Direction, from_input: Tensor, hidden: Tensor) -> Sequence[Tensor]:
    (gate, squash), edge = own.activations, 2 * hidden.shape[1]

    def product(x: Tensor, part: slice) -> Tensor:
        return linear(x, own.weight[part], None if own.bias is None else own.bias[part])

    from_hidden = product(hidden, slice(None if own.is_variant else edge))
    update, reset = gate(from_input[:, :edge] + from_hidden[:, :edge]).chunk(2, 1)
    recalled = reset * from_hidden[:, edge:] if own.is_variant else product(reset * hidden, slice(edge, None))
    candidate = squash(from_input[:, edge:] + recalled)
    return [(hidden - candidate) * update + candidate]


def _lstm(own: _Direction, from_input: Tensor, hidden: Tensor, memory: Tensor) -> Sequence[Tensor]:
    gate, squash, squash_memory = own.activations
    input_gate, output_gate, forget_gate, candidate = (from_input + linear(hidden, own.weight, own.bias)).chunk(4, 1)
    if own.peepholes is not None:
        input_gate, forget_gate = input_gate + own.peepholes[0] * memory, forget_gate + own.peepholes[2] * memory
    input_gate = gate(input_gate)
    memory = (1 - input_gate if own.is_variant else gate(forget_gate)) * memory + input_gate * squash(candidate)
    output_gate = output_gate if own.peepholes is None else output_gate + own.peepholes[1] * memory
    return gate(output_gate) * squash_memory(memory), memory


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None, per_direction: int
) -> Iterator[Activation]:
    """As in ONNX Runtime, `clip` bounds the gates, and not an LSTM's memory."""

    def clipped(function: Activation, bound: float) -> Activation:
        return lambda x: function(x.clamp(-bound, bound))

    given = {"alpha": iter(alphas), "beta": iter(betas)}
    for at, name in enumerate(map(str.lower, names)):
        function, defaults = chosen("an activation", name, _ACTIVATIONS)
        if defaults:
            function = partial(function, **{key: next(given[key], default) for key, default in defaults.items()})
        is_of_memory = at % per_direction == 2
        yield function if clip is None or is_of_memory else clipped(function, clip)


def _sweep(
    step: Callable[..., Sequence[Tensor]],
    own: _Direction,
    products: Tensor,
    state: Sequence[Tensor],
    lengths: Tensor | None,
    backwards: bool,
) -> Sequence[Tensor]:
    """The hidden state of each step, and then the last states. Past its length, a sample gives zeros."""
    outputs = []
    for time in range(len(products))[:: -1 if backwards else 1]:
        after = step(own, products[time], *state)
        if lengths is None:
            state = after
            outputs.append(after[0])
        else:
            is_active = lengths > time
            state = [where(is_active, new, old) for new, old in zip(after, state, strict=True)]
            outputs.append(where(is_active, after[0], 0))
    state = state if lengths is None else [where(lengths > 0, each, 0) for each in state]
    return [stack(outputs[:: -1 if backwards else 1]), *state]


def _add_layer(name: str, step: Callable[..., Sequence[Tensor]], gates: int, usual: list[str]) -> None:
    @operator(name, has_products=True)
    def layer(
        x: Tensor,
        weight: Tensor,
        recurrence: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        hidden: Tensor | None = None,
        memory: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        direction: str,
        hidden_size: int | None = None,
        layout: int = 0,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        linear_before_reset: int = 0,
        input_forget: int = 0,
    ) -> Sequence[Tensor]:
        require(x.ndim == recurrence.ndim == 3, "X and R must have 3 axes.")
        passes, x = chosen("direction", direction, _BACKWARDS), x.transpose(0, 1) if layout else x
        count, batch, size = len(passes), x.shape[1], recurrence.shape[2] if hidden_size is None else hidden_size
        require(len(x) and size > 0, "it needs at least one step, and a positive hidden_size.")
        state_shape = (batch, count, size) if layout else (count, batch, size)
        expected: list[tuple[str, Tensor | None, tuple[int, ...]]] = [
            ("W", weight, (count, gates * size, x.shape[2])),
            ("R", recurrence, (count, gates * size, size)),
            ("B", bias, (count, 2 * gates * size)),
            ("sequence_lens", lengths, (batch,)),
            ("initial_h", hidden, state_shape),
            ("initial_c", memory, state_shape),
            ("P", peepholes, (count, 3 * size)),
        ]
        for label, operand, shape in expected:
            require(operand is None or operand.shape == shape, f"{label} must have shape {shape}.")
        names = activations or usual * count
        require(len(names) >= len(usual) * count, f"it needs {len(usual)} activations for each direction.")
        functions = list(_activations(names, activation_alpha, activation_beta, clip, len(usual)))
        firsts = [x.new_zeros(state_shape) if each is None else each for each in (hidden, memory)[: 1 + (gates == 4)]]
        sweeps = []
        for at, backwards in enumerate(passes):
            of_input, of_hidden = (None, None) if bias is None else bias[at].chunk(2)
            own = _Direction(
                recurrence[at],
                of_hidden,
                None if peepholes is None else peepholes[at].reshape(3, size),
                functions[at * len(usual) : (at + 1) * len(usual)],
                bool(linear_before_reset or input_forget),
            )
            state = [each[:, at] if layout else each[at] for each in firsts]
            ends = None if lengths is None else lengths.unsqueeze(1)
            sweeps.append(_sweep(step, own, linear(x, weight[at], of_input), state, ends, backwards))
        steps, *lasts = zip(*sweeps, strict=True)
        y = stack(steps, 1)
        return [y.permute(2, 0, 1, 3) if layout else y, *[stack(each, 1 if layout else 0) for each in lasts]]


_add_layer("RNN", _rnn, 1, ["Tanh"])
_add_layer("GRU", _gru, 3, ["Sigmoid", "Tanh"])
_add_layer("LSTM", _lstm, 4, ["Sigmoid", "Tanh", "Tanh"])

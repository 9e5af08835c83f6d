"""One direction of one recurrent layer, as one node of the graph. Each of its steps is one cached call.

A state's parts lie side by side, in a row for each sample. The derivative is composed, so every order follows.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from convdrop._core.dtypes import int64
from convdrop._functions.operands import uploaded
from convdrop._functions.scattering import index_select
from convdrop._functions.shapes import cat
from convdrop._graph.mode import no_grad
from convdrop._graph.record import RESULT, record_jointly
from convdrop._program.calls import cached, on_host
from convdrop._tensor import Tensor
from convdrop.nn._functional.linear import linear
from convdrop.nn._functional.recurrent_cells import CELLS, State, StepGradients


def _parts(state: Tensor, weight: Tensor) -> State:
    size = weight.shape[1]
    return [state] if state.shape[1] == size else [state[:, :size], state[:, size:]]


def _joined(parts: Sequence[Tensor], whole: Tensor) -> Tensor:
    """The samples that a step lacks keep their rows of `whole`."""
    rows = cat(parts, 1) if len(parts) > 1 else parts[0]
    return rows if len(rows) == len(whole) else cat([rows, whole[len(rows) :]])


@cached
def _step(
    kind: str, products: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, projection: Tensor | None
) -> Tensor:
    before = _parts(state[: len(products)], weight)
    hidden, *others = CELLS[kind].step(products, linear(before[0], weight, bias), before)
    return _joined([hidden if projection is None else linear(hidden, projection), *others], state)


def _step_gradients(
    kind: str, slopes: Tensor, gradient: Tensor, weight: Tensor, projection: Tensor | None
) -> StepGradients:
    hidden, *others = _parts(gradient, weight)
    return CELLS[kind].backward(slopes, [hidden if projection is None else hidden @ projection, *others])


@cached
def _step_back(
    kind: str, slopes: Tensor, gradient: Tensor, earlier: Tensor, weight: Tensor, projection: Tensor | None
) -> Tensor:
    """The whole gradient of the state before a step, from that of the one after it. `earlier` comes from outside."""
    _, from_hidden, direct = _step_gradients(kind, slopes, gradient[: len(slopes)], weight, projection)
    parts = [from_hidden @ weight]
    if direct is not None:
        parts = [*parts, direct] if kind == "lstm" else [parts[0] + direct]
    return earlier + _joined(parts, gradient)


def sweep(
    kind: str,
    products: Tensor,
    batch_sizes: Sequence[int],
    first: State,
    weights: tuple[Tensor, Tensor | None, Tensor | None],
    backwards: bool,
) -> tuple[Tensor, State]:
    """`products` holds each step's samples in turn, longest first. It gives outputs like that, and the last state."""
    start, direction = cat(first, 1), -1 if backwards else 1
    batch, spans = len(start), list(pairwise(accumulate(batch_sizes, initial=0)))[::direction]
    # For each row of the products, that of the state before it, among those of all steps.
    sources = np.concatenate([at * batch + np.arange(end - low) for at, (low, end) in enumerate(spans)][::direction])

    def rule(
        cotangent: Tensor,
        wanted: Sequence[bool],
        states: Tensor,
        products: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        projection: Tensor | None,
    ) -> list[Tensor | None]:
        places = uploaded(sources, states, int64)
        before = _parts(index_select(states, 0, places), weight)
        from_hidden = linear(before[0], weight, bias)
        slopes, given = CELLS[kind].slopes(products, from_hidden, before), on_host(cotangent)
        rows, totals = on_host(slopes), [given[len(spans) * batch :]]
        matrices = on_host(weight), on_host(projection)
        for at, (low, end) in reversed(list(enumerate(spans))):
            totals.append(_step_back(kind, rows[low:end], totals[-1], given[at * batch : (at + 1) * batch], *matrices))
        after = index_select(cat(totals[-2::-1]), 0, places)
        gradients = _step_gradients(kind, slopes, after, weight, projection)
        return [
            gradients.from_input,
            totals[-1],
            gradients.from_hidden.t() @ before[0] if wanted[2] else None,
            gradients.from_hidden.sum(0) if wanted[3] else None,
            _parts(after, weight)[0].t() @ CELLS[kind].step(products, from_hidden, before)[0] if wanted[4] else None,
        ]

    with no_grad():
        steps, rows = [on_host(start)], on_host(products)
        own = on_host(weights[0]), on_host(weights[1]), on_host(weights[2])
        for low, end in spans:
            steps.append(_step(kind, rows[low:end], steps[-1], *own))
        array = cat(steps)._array
    operands = dict(zip(["input", "state", "weight", "bias", "projection"], [products, start, *weights], strict=True))
    states = record_jointly(kind, array, operands, rule, RESULT, products, *weights)
    outputs = index_select(_parts(states, weights[0])[0], 0, uploaded(sources + batch, states, int64))
    return outputs, _parts(states[len(spans) * batch :], weights[0])

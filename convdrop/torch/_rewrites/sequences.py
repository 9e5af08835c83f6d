"""The calls whose operands come in lists: `einsum`, recurrent layers and CTC."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from convdrop._backend import active_trace
from convdrop._functions import contractions
from convdrop.nn._functional import ctc, recurrent
from convdrop.nn._functional.recurrent_cells import CELLS
from convdrop.torch._calls.binding import as_numbers, by_position
from convdrop.torch._calls.route import Route, call, is_ours
from convdrop.torch._rewrites.registry import exact
from convdrop.torch._table.streams import stream_options


@exact("einsum")
def _einsum(equation: str, tensors: Sequence[torch.Tensor], path: Any = None) -> Any:
    """PyTorch's path depends on whether opt_einsum is installed, and on the sizes."""
    return call("einsum", Route(contractions.einsum, autocast="lower"), equation, *tensors)


def _listed(state: Any) -> list[torch.Tensor]:
    return [state] if isinstance(state, torch.Tensor) else list(state)


def _recurrent(kind: str, *arguments: Any, **options: Any) -> Any:
    input, *rest = by_position(kind, arguments, options)[0] if options else arguments
    is_packed = isinstance(rest[3], int) and isinstance(rest[2], list | tuple)
    state, weights, has_biases, count, p, train, bidirectional, *batch_first = rest[is_packed:]
    if not is_ours([input, *weights]):
        return NotImplemented
    stream = stream_options(kind)["generator"] if train and p and count > 1 else None
    layers = recurrent.Layers(kind, has_biases, count, 1 + bidirectional, p if stream else 0, stream)
    function, how = (recurrent.packed, rest[0].tolist()) if is_packed else (recurrent.padded, batch_first[0])
    return call(kind, Route(function, autocast="lower"), layers, how, input, *_listed(state), *weights)


def _cell(kind: str, input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    route = Route(recurrent.cell, autocast="lower")
    return call(f"{kind}_cell", route, kind, input, w_ih, w_hh, b_ih, b_hh, *_listed(hx))


for _kind in CELLS:
    exact(_kind)(partial(_recurrent, _kind))
    exact(f"{_kind}_cell")(partial(_cell, _kind))


@exact("ctc_loss")
def _ctc_loss(log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, *rest: Any, **options: Any) -> Any:
    if active_trace():
        return NotImplemented
    lengths = [torch.as_tensor(each).tolist() for each in (input_lengths, target_lengths)]
    named = {key: as_numbers(each) for key, each in options.items()}
    route = Route(partial(ctc.ctc_loss, **named) if named else ctc.ctc_loss, autocast="float32")
    return call("ctc_loss", route, log_probs, targets.to(log_probs.device), *lengths, *as_numbers(rest))

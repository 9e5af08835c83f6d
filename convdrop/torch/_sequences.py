"""Rewrites of the calls that take lists of tensors or complex numbers: recurrent layers, `einsum`, CTC and audio."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from convdrop._backend import active_trace
from convdrop._functions import contractions, transcendental
from convdrop._random import Generator
from convdrop.nn._functional import ctc, recurrent, spectral
from convdrop.nn._functional.recurrent_cells import CELLS
from convdrop.torch._dropout import draw_seed
from convdrop.torch._layouts import row_major
from convdrop.torch._rewrites import exact
from convdrop.torch._route import Route, call, is_ours, is_plain

# The Fourier basis of a longer one would take over 256 MB.
_LONGEST_FRAME = 8192


@exact("einsum")
def _einsum(equation: str, tensors: Sequence[torch.Tensor], path: Any = None) -> Any:
    """PyTorch's path depends on whether opt_einsum is installed, and on the sizes."""
    return call("einsum", Route(contractions.einsum, autocast="lower"), equation, *tensors)


def _listed(state: Any) -> list[torch.Tensor]:
    return [state] if isinstance(state, torch.Tensor) else list(state)


def _recurrent(kind: str, input: torch.Tensor, *rest: Any) -> Any:
    is_packed = isinstance(rest[3], int) and isinstance(rest[2], list | tuple)
    state, weights, has_biases, count, p, train, bidirectional, *batch_first = rest[is_packed:]
    if not is_ours([input, *weights]):
        return NotImplemented
    stream = Generator(draw_seed(None)) if train and p and count > 1 else None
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
    route = Route(partial(ctc.ctc_loss, **options) if options else ctc.ctc_loss, autocast="float32")
    return call("ctc_loss", route, log_probs, targets.to(log_probs.device), *lengths, *rest)


def _parts(tensor: Any) -> torch.Tensor | None:
    is_complex = is_plain(tensor) and tensor.is_complex() and tensor.layout is torch.strided
    return torch.view_as_real(tensor.resolve_conj()) if is_complex else None


def _of_complex(name: str, function: Any, input: Any = None, **options: Any) -> Any:
    parts = _parts(input)
    return NotImplemented if parts is None or options else call(name, Route(function), parts[..., 1], parts[..., 0])


for _name in ("abs", "absolute", "__abs__"):
    exact(_name)(partial(_of_complex, "hypot", transcendental.hypot))
exact("angle")(partial(_of_complex, "atan2", transcendental.atan2))


@exact("stft")
def _stft(
    input: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    normalized: Any = False,
    onesided: Any = None,
    return_complex: Any = None,
    align_to_window: Any = None,
    *of_another_overload: Any,
) -> Any:
    """`torch.stft` has padded the signal by now."""
    if (
        return_complex is None
        or align_to_window
        or of_another_overload
        or isinstance(onesided, str)
        or n_fft > _LONGEST_FRAME
    ):
        return NotImplemented
    sizes = n_fft, n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    route = Route(spectral.stft, row_major, autocast="float32")
    parts = call("stft", route, input, *sizes, window, normalized, onesided is not False)
    return torch.view_as_complex(parts) if return_complex and parts is not NotImplemented else parts


@exact("istft")
def _istft(
    input: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    parts = _parts(input)
    if parts is None or return_complex or active_trace() or n_fft > _LONGEST_FRAME:
        return NotImplemented
    sizes = n_fft, n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    return call("istft", Route(spectral.istft, row_major), parts, *sizes, window, center, normalized, length)


def _window(
    name: str, window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Any:
    dtype, requires_grad = options.pop("dtype", None) or torch.get_default_dtype(), options.pop("requires_grad", False)
    if not dtype.is_floating_point or active_trace():
        return NotImplemented
    cosines = {"hann": (0.5, -0.5), "hamming": (alpha, -beta), "blackman": (0.42, -0.5, 0.08), "bartlett": None}[name]
    values = torch.from_numpy(spectral.window(f"{name}_window", window_length, periodic, cosines).numpy())
    return torch.empty(window_length, dtype=dtype, **options).copy_(values).requires_grad_(requires_grad)


for _name in ("hann", "hamming", "blackman", "bartlett"):
    exact(f"{_name}_window")(partial(_window, _name))

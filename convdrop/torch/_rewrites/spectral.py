"""Audio: the short-time Fourier transform, its windows, and the magnitude and angle of its complex results."""

from functools import partial
from typing import Any

import torch

from convdrop._backend import active_trace
from convdrop._functions import transcendental
from convdrop.nn._functional import spectral
from convdrop.torch._calls.binding import as_numbers
from convdrop.torch._calls.route import Route, call, is_plain
from convdrop.torch._rewrites.registry import exact
from convdrop.torch._table.layouts import row_major

# The Fourier basis of a longer one would take over 256 MB.
_LONGEST_FRAME = 8192


def _parts(tensor: Any) -> torch.Tensor | None:
    is_complex = is_plain(tensor) and tensor.is_complex() and tensor.layout is torch.strided
    return torch.view_as_real(tensor.resolve_conj()) if is_complex else None


def _of_complex(name: str, function: Any, input: Any = None, **options: Any) -> Any:
    parts = _parts(input)
    return NotImplemented if parts is None or options else call(name, Route(function), parts[..., 1], parts[..., 0])


for _name in ("abs", "absolute", "__abs__"):
    exact(_name)(partial(_of_complex, "hypot", transcendental.hypot))
exact("angle")(partial(_of_complex, "atan2", transcendental.atan2))


def _frame_sizes(n_fft: int, hop_length: int | None, win_length: int | None) -> tuple[int, int, int]:
    n_fft, hop_length, win_length = as_numbers((n_fft, hop_length, win_length))
    return n_fft, n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length


def _as_wide_as(window: torch.Tensor | None, signal: torch.Tensor) -> torch.Tensor:
    """A window of float64, such as one of NumPy's, widens the result."""
    is_wider = window is not None and window.dtype is torch.float64 and signal.dtype is torch.float32
    return signal.double() if is_wider else signal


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
    **named_of_another_overload: Any,
) -> Any:
    """`torch.stft` has padded the signal by now."""
    if (
        return_complex is None
        or align_to_window
        or of_another_overload
        or named_of_another_overload
        or isinstance(onesided, str)
        or n_fft > _LONGEST_FRAME
    ):
        return NotImplemented
    sizes = _frame_sizes(n_fft, hop_length, win_length)
    route = Route(spectral.stft, row_major, autocast="float32")
    parts = call("stft", route, _as_wide_as(window, input), *sizes, window, normalized, onesided is not False)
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
    sizes, route = _frame_sizes(n_fft, hop_length, win_length), Route(spectral.istft, row_major)
    if onesided is not None and parts.shape[-3:-2] != (sizes[0] // 2 + 1 if onesided else sizes[0],):
        return NotImplemented
    return call("istft", route, _as_wide_as(window, parts), *sizes, window, center, normalized, as_numbers(length))


def _window(
    name: str, window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Any:
    dtype, requires_grad = options.pop("dtype", None) or torch.get_default_dtype(), options.pop("requires_grad", False)
    if not dtype.is_floating_point or active_trace():
        return NotImplemented
    window_length, alpha, beta = as_numbers((window_length, alpha, beta))
    cosines = {"hann": (0.5, -0.5), "hamming": (alpha, -beta), "blackman": (0.42, -0.5, 0.08), "bartlett": None}[name]
    values = torch.from_numpy(spectral.window(f"{name}_window", window_length, periodic, cosines).numpy())
    return torch.empty(window_length, dtype=dtype, **options).copy_(values).requires_grad_(requires_grad)


for _name in ("hann", "hamming", "blackman", "bartlett"):
    exact(f"{_name}_window")(partial(_window, _name))

"""The short-time Fourier transform."""

from convdrop._functions.shapes import stack
from convdrop._tensor import Tensor
from convdrop.nn._functional import spectral as native
from convdrop.onnx._operators.checks import checked_shape, require
from convdrop.onnx._operators.table import operator


@operator("STFT", numbers=["step", "length"], has_products=True)
def stft(
    signal: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int
) -> Tensor:
    # PyTorch's exporters leave out the last axis of a real signal.
    signal = signal.unsqueeze(2) if signal.ndim == 2 else signal
    require(signal.ndim == 3 and signal.shape[2] in (1, 2 - bool(onesided)), "it takes (N, L, 1), or 2 if two-sided.")
    size = length or (signal.shape[1] if window is None else window.numel())
    checked_shape([6, size, size])
    real, *imaginary = (
        native.stft(signal[..., part], size, step, size, window, False, bool(onesided)).transpose(1, 2)
        for part in range(signal.shape[2])
    )
    return real + stack([-imaginary[0][..., 1], imaginary[0][..., 0]], 3) if imaginary else real

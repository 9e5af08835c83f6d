"""Pooling. Inputs are (N, C, ...) or (C, ...), and the output's axes lie in memory in the order of the input's."""

from collections.abc import Sequence
from math import prod
from typing import Any

from convdrop import _host
from convdrop._core import windows as _windows
from convdrop._core.arguments import count, flag, integers
from convdrop._core.dtypes import float32
from convdrop._core.windows import Windows
from convdrop._functions.operands import as_floats
from convdrop._ops.pool import indices_of, window_max, window_sum
from convdrop._program.calls import cached
from convdrop._tensor import Tensor
from convdrop.nn._functional.conv import PerAxis
from convdrop.nn._functional.tensor_like import Same, returned

OutputSize = int | Sequence[int | None]


def _sliding(
    call: str, rank: int, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Windows:
    return _windows.sliding(
        call,
        _windows.check_input(call, x.shape, rank),
        integers(call, "kernel_size", kernel),
        () if stride is None else integers(call, "stride", stride),
        integers(call, "padding", padding),
        integers(call, "dilation", dilation),
        flag(call, "ceil_mode", ceil),
    )


@cached
def max_pool(rank: int, input: Same, return_indices: bool, *arguments: Any) -> Any:
    call = f"max_pool{rank}d"
    x = as_floats(call, "input", input)
    windows = _sliding(call, rank, x, *arguments)
    if x.dtype is float32 and prod(windows.input_size) > 2**32:
        raise ValueError(f"{call}: one channel of {x.shape} has over 2**32 elements. Pool it in parts, or in float64.")
    maxima, marks = window_max(x, windows, flag(call, "return_indices", return_indices))
    if marks is None or not return_indices:
        return returned(maxima, input)
    return returned(maxima, input), returned(x._of(indices_of(marks)), input)


def _average(x: Tensor, windows: Windows, divisor: Any) -> Tensor:
    if not isinstance(divisor, int):
        divisor = x._of(_host.upload("avg_pool", divisor, x.dtype, x._array.storage.backend))
    return window_sum(x, windows).div_(divisor)


@cached
def avg_pool(rank: int, input: Same, with_padding: bool, divisor: int | None, *arguments: Any) -> Same:
    call = f"avg_pool{rank}d"
    x = as_floats(call, "input", input)
    windows, with_padding = _sliding(call, rank, x, *arguments), flag(call, "count_include_pad", with_padding)
    if divisor is not None:
        return returned(_average(x, windows, count(call, "divisor_override", divisor, 1)), input)
    return returned(_average(x, windows, _windows.element_counts(windows, with_padding)), input)


@cached
def adaptive_avg_pool(rank: int, input: Same, output_size: OutputSize) -> Same:
    call = f"adaptive_avg_pool{rank}d"
    x = as_floats(call, "input", input)
    size = _windows.check_input(call, x.shape, rank)
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        output_size = [own if wanted is None else wanted for own, wanted in zip(size, output_size, strict=True)]
    windows = _windows.adaptive(call, size, integers(call, "output_size", output_size))
    if prod(windows.output_size) == 1:
        return returned(x.mean(tuple(range(-rank, 0)), keepdim=True), input)
    return returned(_average(x, windows, _windows.element_counts(windows, False)), input)


def max_pool1d(
    input: Same,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of (N, C, L). Of equal elements, the first takes the gradient."""
    return max_pool(1, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: Same,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of (N, C, H, W). Of equal elements, the first takes the gradient."""
    return max_pool(2, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool3d(
    input: Same,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of (N, C, D, H, W). Of equal elements, the first takes the gradient."""
    return max_pool(3, input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    input: Same,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Same:
    """The mean of each window of (N, C, L)."""
    return avg_pool(1, input, count_include_pad, None, kernel_size, stride, padding, 1, ceil_mode)


def avg_pool2d(
    input: Same,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Same:
    """The mean of each window of (N, C, H, W)."""
    return avg_pool(2, input, count_include_pad, divisor_override, kernel_size, stride, padding, 1, ceil_mode)


def avg_pool3d(
    input: Same,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Same:
    """The mean of each window of (N, C, D, H, W)."""
    return avg_pool(3, input, count_include_pad, divisor_override, kernel_size, stride, padding, 1, ceil_mode)


def adaptive_avg_pool1d(input: Same, output_size: OutputSize) -> Same:
    """The means of the windows of (N, C, L) that give `output_size`. None keeps an axis as it is."""
    return adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Same, output_size: OutputSize) -> Same:
    """The means of the windows of (N, C, H, W) that give `output_size`. None keeps an axis as it is."""
    return adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Same, output_size: OutputSize) -> Same:
    """The means of the windows of (N, C, D, H, W) that give `output_size`. None keeps an axis as it is."""
    return adaptive_avg_pool(3, input, output_size)

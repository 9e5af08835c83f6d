"""The six convolutions."""

from collections.abc import Callable, Sequence
from typing import Any

from convdrop._backend.protocol import ConvPass
from convdrop._core import geometry as _geometry
from convdrop._core.geometry import Geometry
from convdrop._functions.operands import as_floats
from convdrop._ops.conv import conv_forward, conv_input_grad
from convdrop._program.calls import cached
from convdrop.nn._functional.tensor_like import Same, TensorLike, as_partner, returned

PerAxis = int | Sequence[int]


def _convolve(
    input: Same, weight: TensorLike, bias: TensorLike | None, call: str, rank: int, which: ConvPass, *arguments: Any
) -> Same:
    x = as_floats(call, "input", input)
    w = as_partner(call, "weight", weight, "input", x)
    b = None if bias is None else as_partner(call, "bias", bias, "input", x)
    is_forward = which == "forward"
    describe: Callable[..., Geometry] = _geometry.forward if is_forward else _geometry.transposed
    geometry = describe(call, rank, x._array.shape, w._array.shape, *arguments)
    if b is not None:
        _geometry.check_bias(call, b._array.shape, geometry.out_channels if is_forward else geometry.in_channels)
    primitive = conv_forward if is_forward else conv_input_grad
    if len(x._array.shape) < rank + 2:
        return returned(primitive(x.unsqueeze(0), w, b, geometry).squeeze(0), input, weight, bias)
    return returned(primitive(x, w, b, geometry), input, weight, bias)


@cached
def conv1d(
    input: Same,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Same:
    """Convolves (N, C, L) or (C, L) with a weight of (out_channels, C / groups, L).

    `padding` may be "same" or "valid". The output's axes lie in memory in the order of the input's.
    """
    return _convolve(input, weight, bias, "conv1d", 1, "forward", stride, padding, dilation, groups)


@cached
def conv2d(
    input: Same,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Same:
    """Convolves (N, C, H, W) or (C, H, W) with a weight of (out_channels, C / groups, H, W).

    `padding` may be "same" or "valid". The output's axes lie in memory in the order of the input's.
    """
    return _convolve(input, weight, bias, "conv2d", 2, "forward", stride, padding, dilation, groups)


@cached
def conv3d(
    input: Same,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Same:
    """Convolves (N, C, D, H, W) or (C, D, H, W) with a weight of (out_channels, C / groups, D, H, W).

    `padding` may be "same" or "valid". The output's axes lie in memory in the order of the input's.
    """
    return _convolve(input, weight, bias, "conv3d", 3, "forward", stride, padding, dilation, groups)


@cached
def conv_transpose1d(
    input: Same,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Same:
    """The adjoint of `conv1d`, with a weight of (C, out_channels / groups, L)."""
    arguments = stride, padding, output_padding, dilation, groups
    return _convolve(input, weight, bias, "conv_transpose1d", 1, "input_grad", *arguments)


@cached
def conv_transpose2d(
    input: Same,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Same:
    """The adjoint of `conv2d`, with a weight of (C, out_channels / groups, H, W)."""
    arguments = stride, padding, output_padding, dilation, groups
    return _convolve(input, weight, bias, "conv_transpose2d", 2, "input_grad", *arguments)


@cached
def conv_transpose3d(
    input: Same,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Same:
    """The adjoint of `conv3d`, with a weight of (C, out_channels / groups, D, H, W)."""
    arguments = stride, padding, output_padding, dilation, groups
    return _convolve(input, weight, bias, "conv_transpose3d", 3, "input_grad", *arguments)

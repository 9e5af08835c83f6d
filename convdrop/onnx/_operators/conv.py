"""Convolutions."""

from collections.abc import Callable

from convdrop._tensor import Tensor
from convdrop.nn._functional import conv as native
from convdrop.nn._functional.padding import pad
from convdrop.onnx._operators.checks import checked_shape, require
from convdrop.onnx._operators.table import operator
from convdrop.onnx._operators.windows import Sizes, axes_given, per_axis, sliding_axes

_FORWARD: list[Callable[..., Tensor]] = [native.conv1d, native.conv2d, native.conv3d]
_TRANSPOSED: list[Callable[..., Tensor]] = [native.conv_transpose1d, native.conv_transpose2d, native.conv_transpose3d]


def _kernel(weight: Tensor, kernel_shape: Sizes) -> Sizes:
    require(tuple(kernel_shape) in ((), weight.shape[2:]), f"kernel_shape={kernel_shape} is not that of the weight.")
    return weight.shape[2:]


@operator("Conv", has_products=True)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
) -> Tensor:
    axes = sliding_axes(x, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    _, _, strides, dilations, before, after = zip(*axes, strict=True)
    checked_shape([each.length + each.before + each.after for each in axes])
    if before != after:
        x, before = pad(x, [width for each in axes[::-1] for width in (each.before, each.after)]), (0,)
    return _FORWARD[len(axes) - 1](x, weight, bias, strides, before, dilations, group)


@operator("ConvTranspose", has_products=True)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
) -> Tensor:
    axes = axes_given(x, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    rank, convolve = len(axes), _TRANSPOSED[len(axes) - 1]
    extras = per_axis("output_padding", output_padding, rank, 0)
    whole = checked_shape([(a.length - 1) * a.stride + a.span + extra for a, extra in zip(axes, extras, strict=True)])
    if output_shape or auto_pad.startswith("SAME"):
        wanted = per_axis("output_shape", output_shape[-rank:] or [each.length * each.stride for each in axes], rank, 1)
        # What the kernel cannot reach comes last.
        axes = [
            each.sharing(size - goal, auto_pad) if size >= goal else each._replace(before=0, after=size - goal)
            for each, size, goal in zip(axes, whole, wanted, strict=True)
        ]
    _, _, strides, dilations, before, _ = zip(*axes, strict=True)
    growths = [each.before - each.after + extra for each, extra in zip(axes, extras, strict=True)]
    if all(0 <= growth < each.stride for each, growth in zip(axes, growths, strict=True)):
        return convolve(x, weight, bias, strides, before, growths, group, dilations)
    widths = [
        width for a, extra in zip(axes[::-1], extras[::-1], strict=True) for width in (-a.before, extra - a.after)
    ]
    y = pad(convolve(x, weight, None, strides, 0, 0, group, dilations), widths)
    require(bias is None or bias.shape == y.shape[1:2], "the bias needs one value for each output channel.")
    return y if bias is None else y + bias.reshape(len(bias), *[1] * rank)

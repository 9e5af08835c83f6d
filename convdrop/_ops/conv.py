"""The three convolution primitives. Each one's derivatives are the other two, or itself."""

from convdrop._array import Array
from convdrop._core.geometry import Geometry
from convdrop._core.layout import Shape
from convdrop._graph.record import record
from convdrop._graph.variable import V
from convdrop._ops import long_chains
from convdrop._ops.views import sum_axes


def conv_forward(x: V, weight: V, bias: V | None, geometry: Geometry, like: V | None = None) -> V:
    """In all three, the result's axes lie in the order of `like`'s, or else of the first operand's."""
    out = (x if like is None else like)._array.empty_like(geometry.output_shape)
    if geometry.is_empty:
        _fill_with_bias(out, bias)
    else:
        run = long_chains.forward if long_chains.is_long(geometry, False) else out.storage.backend.conv_forward
        run(out, x._array, weight._array, None if bias is None else bias._array, geometry)
    return record(
        "convolution",
        out,
        ("input", x, lambda c, x, weight: conv_input_grad(c, weight, None, geometry, like=x), x, weight),
        ("weight", weight, lambda c, x, weight: conv_weight_grad(x, c, geometry, like=weight), x, weight),
        ("bias", bias, _bias_grad),
    )


def conv_input_grad(g: V, weight: V, bias: V | None, geometry: Geometry, like: V | None = None) -> V:
    out = (g if like is None else like)._array.empty_like(geometry.input_shape)
    if geometry.is_empty:
        _fill_with_bias(out, bias)
    else:
        run = long_chains.input_grad if long_chains.is_long(geometry, True) else out.storage.backend.conv_input_grad
        run(out, g._array, weight._array, None if bias is None else bias._array, geometry)
    return record(
        "transposed convolution",
        out,
        ("input", g, lambda c, g, weight: conv_forward(c, weight, None, geometry, like=g), g, weight),
        ("weight", weight, lambda c, g, weight: conv_weight_grad(c, g, geometry, like=weight), g, weight),
        ("bias", bias, _bias_grad),
    )


def conv_weight_grad(x: V, g: V, geometry: Geometry, like: V | None = None) -> V:
    out = (x if like is None else like)._array.empty_like(geometry.weight_shape)
    if geometry.is_empty:
        out.fill(0)
    else:
        out.storage.backend.conv_weight_grad(out, x._array, g._array, geometry)
    return record(
        "convolution weight gradient",
        out,
        ("input", x, lambda c, x, g: conv_input_grad(g, c, None, geometry, like=x), x, g),
        ("grad_output", g, lambda c, x, g: conv_forward(x, c, None, geometry, like=g), x, g),
    )


def _fill_with_bias(out: Array, bias: V | None) -> None:
    out.fill(0)
    if bias is not None:
        spread: Shape = (0, bias._array.strides[0]) + (0,) * (len(out.shape) - 2)
        out.assign("add", out, bias._array.view(out.shape, spread))


def _bias_grad(cotangent: V) -> V:
    return sum_axes(cotangent, (0, *range(2, len(cotangent._array.shape))), keep=False)

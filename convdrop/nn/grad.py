"""The two gradients of a convolution, as functions of their own. Both are differentiable."""

from collections.abc import Sequence
from typing import Any

from convdrop._core import geometry as _geometry
from convdrop._core.arguments import check_elements, integers
from convdrop._core.geometry import Geometry
from convdrop._core.layout import Shape
from convdrop._functions.operands import as_floats
from convdrop._ops.conv import conv_input_grad, conv_weight_grad
from convdrop._program.calls import cached
from convdrop._tensor import Tensor
from convdrop.nn._functional.conv import PerAxis
from convdrop.nn._functional.tensor_like import Same, TensorLike, as_partner, returned

__all__ = ["conv1d_input", "conv1d_weight", "conv2d_input", "conv2d_weight", "conv3d_input", "conv3d_weight"]


def _shape(call: str, name: str, size: Sequence[int]) -> Shape:
    shape = integers(call, name, size)
    check_elements(call, shape)
    return shape


def _batched(
    call: str, rank: int, x: Shape, w: Shape, g: Tensor, arguments: tuple[Any, ...]
) -> tuple[Geometry, Tensor]:
    geometry = _geometry.forward(call, rank, x, w, *arguments)
    expected = geometry.output_shape[-len(x) :]
    if g.shape != expected:
        raise ValueError(
            f"{call}: grad_output has shape {g.shape}, but input {x} and weight {w} give {expected}. "
            "Pass the forward call's stride, padding, dilation and groups."
        )
    return geometry, g if g.ndim == rank + 2 else g.unsqueeze(0)


def _input(grad_output: Same, weight: TensorLike, rank: int, input_size: Sequence[int], *arguments: Any) -> Same:
    call = f"conv{rank}d_input"
    shape, g = _shape(call, "input_size", input_size), as_floats(call, "grad_output", grad_output)
    w = as_partner(call, "weight", weight, "grad_output", g)
    geometry, g = _batched(call, rank, shape, w.shape, g, arguments)
    result = conv_input_grad(g, w, None, geometry)
    if len(shape) < rank + 2:
        return returned(result.squeeze(0), grad_output, weight)
    return returned(result, grad_output, weight)


def _weight(input: TensorLike, grad_output: Same, rank: int, weight_size: Sequence[int], *arguments: Any) -> Same:
    call = f"conv{rank}d_weight"
    shape, x = _shape(call, "weight_size", weight_size), as_floats(call, "input", input)
    geometry, g = _batched(
        call, rank, x.shape, shape, as_partner(call, "grad_output", grad_output, "input", x), arguments
    )
    x = x if x.ndim == rank + 2 else x.unsqueeze(0)
    result = conv_weight_grad(x, g, geometry)
    return returned(result, grad_output, input)


@cached
def conv1d_input(
    input_size: Sequence[int],
    weight: TensorLike,
    grad_output: Same,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Same:
    """The gradient of `conv1d` with respect to its input."""
    return _input(grad_output, weight, 1, input_size, stride, padding, dilation, groups)


@cached
def conv1d_weight(
    input: TensorLike,
    weight_size: Sequence[int],
    grad_output: Same,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Same:
    """The gradient of `conv1d` with respect to its weight."""
    return _weight(input, grad_output, 1, weight_size, stride, padding, dilation, groups)


@cached
def conv2d_input(
    input_size: Sequence[int],
    weight: TensorLike,
    grad_output: Same,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Same:
    """The gradient of `conv2d` with respect to its input."""
    return _input(grad_output, weight, 2, input_size, stride, padding, dilation, groups)


@cached
def conv2d_weight(
    input: TensorLike,
    weight_size: Sequence[int],
    grad_output: Same,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Same:
    """The gradient of `conv2d` with respect to its weight."""
    return _weight(input, grad_output, 2, weight_size, stride, padding, dilation, groups)


@cached
def conv3d_input(
    input_size: Sequence[int],
    weight: TensorLike,
    grad_output: Same,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Same:
    """The gradient of `conv3d` with respect to its input."""
    return _input(grad_output, weight, 3, input_size, stride, padding, dilation, groups)


@cached
def conv3d_weight(
    input: TensorLike,
    weight_size: Sequence[int],
    grad_output: Same,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Same:
    """The gradient of `conv3d` with respect to its weight."""
    return _weight(input, grad_output, 3, weight_size, stride, padding, dilation, groups)

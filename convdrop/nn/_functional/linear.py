"""The fully connected layer."""

from math import prod

from convdrop._core import geometry, layout
from convdrop._functions.operands import as_floats, as_tensor
from convdrop._functions.products import multiplied
from convdrop._ops import matmul
from convdrop._ops.views import reshape
from convdrop._program.calls import cached
from convdrop._tensor import Tensor
from convdrop.nn._functional.tensor_like import Same, TensorLike, as_partner, returned


@cached
def linear(input: Same, weight: TensorLike, bias: TensorLike | None = None) -> Same:
    """`input @ weight.T + bias`, for an input of (..., in_features) and a weight of (out_features, in_features)."""
    x: Tensor = as_floats("linear", "input", input)
    w = as_partner("linear", "weight", weight, "input", x)
    b = None if bias is None else as_partner("linear", "bias", bias, "input", x)
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:]:
        raise ValueError(
            f"linear: input {x.shape} does not fit weight {w.shape}. "
            "Pass (..., in_features) and (out_features, in_features); an image may need flatten(1)."
        )
    if b is not None:
        geometry.check_bias("linear", b.shape, w.shape[0])
    if x.ndim == 2:
        return returned(matmul.linear(x, w, b), input, weight, bias)
    rows = matmul.linear(reshape(x, (prod(x.shape[:-1]), w.shape[1])), w, b)
    return returned(reshape(rows, (*x.shape[:-1], w.shape[0])), input, weight, bias)


def broadcasting_linear(input: Same, weight: TensorLike, bias: TensorLike | None = None) -> Same:
    """`linear`, where the weight may also be a vector, and the bias anything that broadcasts."""
    w, b = as_floats("linear", "weight", weight), None if bias is None else as_tensor("linear", "bias", bias)
    if w.ndim > 2 or (w.ndim == 2 and (b is None or b.shape == w.shape[:1])):
        return linear(input, weight, bias)
    product = multiplied("linear", as_floats("linear", "input", input), w.t())
    if b is not None:
        layout.broadcast_shapes("linear", product.shape, b.shape)
    return returned(product if b is None else product + b, input, weight, bias)

"""Which of PyTorch's functions convdrop computes, and with what.

These are the native ones. `torch.nn.functional` checks its arguments in Python, and then calls them.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch

import convdrop as cd
import convdrop.nn.functional as F
from convdrop._core.arguments import is_number
from convdrop._tensor import Tensor
from convdrop.torch import _composed, _dropout, _nearest
from convdrop.torch._autograd import Gate
from convdrop.torch._binding import Arguments, Options
from convdrop.torch._compat import aten, native_nn
from convdrop.torch._composed import REDUCTIONS
from convdrop.torch._crossing import DTYPES
from convdrop.torch._route import Route

Prepared = tuple[Arguments, Options] | None

ROUTES: dict[Any, Route] = {}
NAMESPACES = torch, torch.Tensor, native_nn, torch.special, torch.linalg
_CHANNELS_LAST = {4: (cd.channels_last, torch.channels_last), 5: (cd.channels_last_3d, torch.channels_last_3d)}


def _add(names: str, function: Callable[..., Any], overwrite: Callable[..., Any] | None = None, **how: Any) -> None:
    """Routes each name wherever PyTorch has it, along with its form in place."""
    for name in names.split():
        in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
        for namespace in NAMESPACES:
            if callable(found := getattr(namespace, name, None)):
                ROUTES[found] = Route(function, **how)
            if callable(found := getattr(namespace, in_place, None)):
                ROUTES[found] = Route(function, in_place=True, overwrite=overwrite, **how)


def _row_major(x: Tensor) -> Tensor:
    return x.contiguous()


def _image(x: Tensor) -> Tensor:
    return x if x.ndim in _CHANNELS_LAST and x.is_contiguous(_CHANNELS_LAST[x.ndim][0]) else x.contiguous()


# Some functions are exact in PyTorch, but their gradients are sums. They are routed only when such a sum will follow.


def _needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def _if_differentiated(*arguments: Any, **options: Any) -> Prepared:
    return (arguments, options) if _needs_gradient(arguments[0]) else None


def _if_broadcast(*arguments: Any, **options: Any) -> Prepared:
    tensors = [each for each in (*arguments, *options.values()) if isinstance(each, torch.Tensor)]
    spread = any(_needs_gradient(each) and each.shape != other.shape for each in tensors for other in tensors)
    return (arguments, options) if spread else None


def _if_scaled_or_broadcast(*arguments: Any, **options: Any) -> Prepared:
    return (arguments, options) if options.get("alpha", 1) != 1 else _if_broadcast(*arguments, **options)


def _if_true_division(*arguments: Any, rounding_mode: str | None = None, **options: Any) -> Prepared:
    return None if rounding_mode else (arguments, options)


def _if_operands(*arguments: Any, **options: Any) -> Prepared:
    """An operator must still give way to the other operand's class."""
    return (
        (arguments, options) if all(isinstance(each, torch.Tensor) or is_number(each) for each in arguments) else None
    )


def _expansion(input: torch.Tensor, *sizes: Any, implicit: bool = False) -> Prepared:
    if not _needs_gradient(input):
        return None
    shape = input.detach().expand(*sizes).shape
    return ((input, tuple(shape)), {}) if shape.numel() > input.numel() else None


def _nearest_sources(input: torch.Tensor, *sizes: Any) -> Prepared:
    axes = _nearest.axes_of(input, *sizes) if _needs_gradient(input) else None
    if axes is None:
        return None
    factors = [axis.whole_factor for axis in axes]
    if all(factors):
        return (input, factors), {}
    return _if_wide(input, None, *_nearest.sources(input, axes))


def _if_wide(*arguments: Any, **options: Any) -> Prepared:
    """Half precision is left to PyTorch, and not refused."""
    floats = [each.dtype for each in arguments if isinstance(each, torch.Tensor) and each.is_floating_point()]
    return (arguments, options) if all(dtype in DTYPES for dtype in floats) else None


def _if_no_indices(input: torch.Tensor, *rest: Any) -> Prepared:
    """Along one axis, PyTorch takes the first of equal elements."""
    return _if_wide(input, *rest) if not rest or isinstance(rest[0], torch.Tensor) else None


def _if_tensor_bounds(input: torch.Tensor, *bounds: Any) -> Prepared:
    return _if_wide(input, *bounds) if any(isinstance(each, torch.Tensor) for each in bounds) else None


def _format_of_the_input(input: torch.Tensor, *rest: Any) -> torch.memory_format:
    return _nearest.memory_format_of(input)


def _format_of_the_weight(input: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.memory_format | None:
    """In PyTorch, a channels-last weight makes the result channels-last."""
    if weight.is_contiguous() or not input.dim() == weight.dim() in _CHANNELS_LAST:
        return None
    memory_format = _CHANNELS_LAST[weight.dim()][1]
    return memory_format if weight.is_contiguous(memory_format=memory_format) else None


def _in_the_layout_of_the_weight(input: torch.Tensor, *rest: Any) -> Prepared:
    """It saves rearranging the result. But a copy in the graph would regroup the terms of a second derivative."""
    memory_format = None if _needs_gradient(input) else _format_of_the_weight(input, *rest)
    return (input if memory_format is None else input.contiguous(memory_format=memory_format), *rest), {}


def _above_zero(cotangent: torch.Tensor, result: torch.Tensor) -> Any:
    return aten.threshold_backward(cotangent, result, 0)


def _between(min_val: float = -1.0, max_val: float = 1.0) -> Gate:
    def gradient(cotangent: torch.Tensor, values: torch.Tensor) -> Any:
        # At a NaN, ATen's vector loop stops the cotangent and its scalar loop does not.
        return aten.hardtanh_backward(cotangent, values.nan_to_num(inf, inf, -inf), min_val, max_val)

    return Gate(gradient, keeps_result=False)


# Functions whose arguments PyTorch orders or names differently.


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    if not 3 <= weight.ndim <= 5:
        raise ValueError(f"convolution: weight {weight.shape} has {weight.ndim} axes. Pass one with 3, 4 or 5.")
    function = getattr(F, f"conv{'_transpose' * transposed}{weight.ndim - 2}d")
    rest = (output_padding, groups, dilation) if transposed else (dilation, groups)
    return function(input, weight, bias, stride, padding, *rest)


def _upsample_nearest(input: Tensor, factors: list[int] | None, *sources: Tensor) -> Tensor:
    return _composed.upsample_nearest(input, factors) if factors else _nearest.selected(input, *sources)


def _batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Tensor:
    return F.group_norm(input, num_groups, weight, bias, eps)


def _vector_norm(input: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x = input if dtype is None else input.to(dtype)
    # PyTorch's count of the elements that are not zero stays in the graph, with a gradient of zero.
    return cd.where(x != 0, 1, x.sign().abs()).sum(dim, keepdim) if ord == 0 else x.norm(ord, dim, keepdim)


def _if_vector_norm(input: torch.Tensor, ord: Any = None, dim: Any = None, *rest: Any, **options: Any) -> Prepared:
    axes = input.dim() if dim is None else 1 if isinstance(dim, int) else len(dim)
    return ((input, 2 if ord is None else ord, dim, *rest), options) if ord is None or axes == 1 else None


def _mse_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return F.mse_loss(input, target, reduction=REDUCTIONS[reduction])


def _nll_loss(
    input: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignore_index: int = -100
) -> Tensor:
    return F.nll_loss(input, target, weight, ignore_index=ignore_index, reduction=REDUCTIONS[reduction])


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    how = REDUCTIONS[reduction]
    return F.cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=how, label_smoothing=label_smoothing
    )


def _with_logits(
    input: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Tensor:
    how = REDUCTIONS[reduction]
    return F.binary_cross_entropy_with_logits(input, target, weight, reduction=how, pos_weight=pos_weight)


def _if_margins_repeat(input: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Prepared:
    return None if mode == "constant" else _if_differentiated(input, pad, mode, value)


def _dot(input: Tensor, tensor: Tensor) -> Tensor:
    if input.ndim != 1 or tensor.ndim != 1:
        raise ValueError(f"dot: {input.shape} and {tensor.shape} must both be vectors. Use matmul.")
    return input @ tensor


def _mv(input: Tensor, vec: Tensor) -> Tensor:
    if input.ndim != 2 or vec.ndim != 1:
        raise ValueError(f"mv: {input.shape} and {vec.shape} must be a matrix and a vector. Use matmul.")
    return input @ vec


_AS_A_CONVOLUTION: Any = {
    "layout": _image,
    "prepare": _in_the_layout_of_the_weight,
    "memory_format": _format_of_the_weight,
}
for _rank in (1, 2, 3):
    for _name in (f"conv{_rank}d", f"conv_transpose{_rank}d"):
        _add(_name, getattr(F, _name), **_AS_A_CONVOLUTION)
    for _name in (f"max_pool{_rank}d", f"avg_pool{_rank}d", f"adaptive_avg_pool{_rank}d"):
        _add(_name, getattr(F, _name), layout=_image)
    _add(f"max_pool{_rank}d_with_indices", partial(getattr(F, f"max_pool{_rank}d"), return_indices=True), layout=_image)
    _add(f"upsample_nearest{_rank}d", _upsample_nearest, prepare=_nearest_sources, memory_format=_format_of_the_input)
_add("convolution", _convolution, **_AS_A_CONVOLUTION)
_add("pad", F.pad, layout=_image, prepare=_if_margins_repeat)

_add("dropout", F.dropout, partial(F.dropout, inplace=True), prepare=_dropout.prepare)
_add("feature_dropout", _dropout.of_channels, prepare=_dropout.prepare)
_add("scaled_dot_product_attention", _dropout.attention, layout=_row_major, prepare=_dropout.prepare_attention)

_add("batch_norm", _batch_norm, layout=_image)
_add("group_norm", _group_norm, layout=_image)
_add("_weight_norm", _composed.weight_norm)
_add("vector_norm", _vector_norm, layout=_row_major)
ROUTES[torch.linalg.norm] = Route(_vector_norm, _row_major, _if_vector_norm)

_add("relu", F.relu, Tensor.relu_, gate=lambda: Gate(_above_zero, keeps_result=True))
_add("leaky_relu", F.leaky_relu, partial(F.leaky_relu, inplace=True))
_add("hardtanh", _composed.hardtanh, _composed.hardtanh_, gate=_between)
_relu6 = (partial(function, min_val=0, max_val=6) for function in (_composed.hardtanh, _composed.hardtanh_))
_add("relu6", *_relu6, gate=partial(_between, 0, 6))
for _name in ("elu", "gelu", "prelu", "softplus"):
    _add(_name, getattr(F, _name))
for _name in ("hardsigmoid", "hardswish", "silu", "mish", "selu", "log_sigmoid", "glu"):
    _add(_name, getattr(_composed, _name))
for _name in ("exp", "log", "log2", "log1p", "erf", "erfc", "tanh", "sigmoid", "sqrt", "rsqrt", "square", "lerp"):
    _add(_name, getattr(cd, _name))
_add("expit", cd.sigmoid)
_add("reciprocal", lambda input: 1 / input, writable=(0,))
_add("addcmul", cd.addcmul)
_add("addcdiv", cd.addcdiv)
_add("pow __pow__", cd.pow, prepare=_if_operands, writable=(-1,))
_add("__rpow__", lambda exponent, base: cd.pow(base, exponent), prepare=_if_operands)
# On CUDA, PyTorch divides by a number by multiplying with its reciprocal.
_add("div divide true_divide __truediv__", cd.div, prepare=_if_true_division)
_add("__rtruediv__", lambda divisor, dividend: cd.div(dividend, divisor), prepare=_if_operands, writable=(0,))

_add("add __add__ __radd__", cd.add, prepare=_if_scaled_or_broadcast)
_add("sub subtract __sub__", cd.sub, prepare=_if_scaled_or_broadcast)
_add("mul multiply __mul__ __rmul__", cd.mul, prepare=_if_broadcast)
# Between 0 and -0, PyTorch's vector loops and its scalar loops choose differently.
for _name in ("maximum", "minimum"):
    _add(_name, getattr(cd, _name), prepare=_if_wide)
for _name in ("amax", "amin"):
    _add(_name, getattr(cd, _name), layout=_row_major, prepare=_if_wide)
for _name in ("max", "min"):
    _add(_name, getattr(cd, _name), prepare=_if_no_indices)
_add("clamp clip", cd.clamp, prepare=_if_tensor_bounds)
_add("clamp_min", cd.clamp_min, prepare=_if_tensor_bounds)
_add("clamp_max", cd.clamp_max, prepare=_if_tensor_bounds)
ROUTES[torch.where] = Route(cd.where, prepare=_if_broadcast)
_add("expand broadcast_to", Tensor.expand, prepare=_expansion, is_view=True)
_add("expand_as", Tensor.expand, prepare=lambda input, other: _expansion(input, other.shape), is_view=True)
_add("repeat", Tensor.repeat, layout=_row_major, prepare=_if_differentiated)

for _name in ("sum", "mean", "var", "std", "softmax", "log_softmax", "matmul", "mm", "bmm", "addmm"):
    _add(_name, getattr(cd, _name), layout=_row_major)
_add("__matmul__", cd.matmul, layout=_row_major)
for _name in ("linear", "baddbmm", "layer_norm", "rms_norm", "logsumexp", "cosine_similarity"):
    _add(_name, getattr(_composed, _name), layout=_row_major)
_add("instance_norm", _composed.instance_norm, layout=_row_major, writable=(1, 2, 3, 4))
_add("dot", _dot)
_add("vdot", lambda input, other: _dot(input, other))
_add("mv", _mv)

for _name in ("l1_loss", "huber_loss", "smooth_l1_loss"):
    _add(_name, getattr(_composed, _name))
_add("mse_loss", _mse_loss)
_add("nll_loss_nd", _nll_loss, layout=_row_major)
_add("cross_entropy_loss", _cross_entropy, layout=_row_major)
_add("binary_cross_entropy_with_logits", _with_logits)

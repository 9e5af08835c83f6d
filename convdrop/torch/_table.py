"""Which of PyTorch's functions convdrop computes, and with which native function.

The names are ATen's. `torch.nn.functional` checks its arguments in Python, and then calls these.
tools/operation_tables.py writes the table of docs/pytorch.md from this one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import convdrop as cd
import convdrop.nn.functional as F
from convdrop._functions import composed_reductions, products, unary
from convdrop._tensor import Tensor
from convdrop.nn._functional import activation, attention, distance, dropout, linear, normalization
from convdrop.torch import _adapters, _conditions, _dropout, _gates, _layouts
from convdrop.torch._compat import native_nn
from convdrop.torch._layouts import image, row_major
from convdrop.torch._route import Route

NAMESPACES = torch, torch.Tensor, native_nn, torch.special, torch.linalg
ROUTES: dict[Any, Route] = {}  # by PyTorch's function
KINDS: dict[str, dict[str, Route]] = {}  # by kind, and then by name


def _add(
    kind: str, names: str, function: Callable[..., Any], overwrite: Callable[..., Any] | None = None, **how: Any
) -> None:
    """Routes each name wherever PyTorch has it, along with its form in place. `torch.name` means only that one."""
    for written in names.split():
        KINDS.setdefault(kind, {})[written] = Route(function, **how)
        owner, _, name = written.rpartition(".")
        in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
        for namespace in [each for each in NAMESPACES if owner in ("", each.__name__)]:
            if callable(found := getattr(namespace, name, None)):
                ROUTES[found] = Route(function, **how)
            if callable(found := getattr(namespace, in_place, None)):
                ROUTES[found] = Route(function, in_place=True, overwrite=overwrite, **how)


def _add_namesakes(kind: str, names: str, module: Any, **how: Any) -> None:
    """For functions that `module` has under the same names, with the same arguments."""
    for name in names.split():
        _add(kind, name, getattr(module, name), **how)


def _in_each_rank(*stems: str) -> str:
    return " ".join(f"{stem}{rank}d" for stem in stems for rank in (1, 2, 3))


def _and_in_place(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return function, partial(function, inplace=True)


_kind = "Convolution"
_how: dict[str, Any] = {
    "layout": image,
    "prepare": _layouts.in_the_layout_of_the_weight,
    "memory_format": _layouts.format_of_the_weight,
}
_add_namesakes(_kind, _in_each_rank("conv", "conv_transpose"), F, **_how)
_add(_kind, "convolution", _adapters.convolution, **_how)

_kind = "Dropout"
_add(_kind, "dropout", *_and_in_place(F.dropout), prepare=_dropout.if_dropping)
_add(_kind, "feature_dropout", dropout.feature_dropout, prepare=_dropout.if_dropping)

_kind = "Products"
_add(_kind, "linear", linear.broadcasting_linear, layout=row_major)
_add(_kind, "matmul __matmul__", cd.matmul, layout=row_major)
_add_namesakes(_kind, "mm bmm addmm baddbmm", products, layout=row_major)
_add(_kind, "mv", products.mv)
_add(_kind, "dot vdot", products.dot)
_add_namesakes(_kind, "scaled_dot_product_attention", attention, layout=row_major, prepare=_dropout.if_ungrouped)

_kind = "Normalisation"
_add_namesakes(_kind, "batch_norm group_norm", _adapters, layout=image)
_add(_kind, "instance_norm", _adapters.instance_norm, layout=row_major, writable=(1, 2, 3, 4))
_add(_kind, "layer_norm", _adapters.layer_norm, layout=row_major)
_add(_kind, "rms_norm", normalization.rms_norm, layout=row_major)
_add(_kind, "_weight_norm", normalization.weight_norm)

_kind = "Pooling"
_add_namesakes(_kind, _in_each_rank("max_pool", "avg_pool", "adaptive_avg_pool"), F, layout=image)
for _name in _in_each_rank("max_pool").split():
    _add(_kind, f"{_name}_with_indices", partial(getattr(F, _name), return_indices=True), layout=image)

_kind = "Activation"
_add(_kind, "relu", F.relu, Tensor.relu_, gate=_gates.above_zero)
_add(_kind, "relu6", *_and_in_place(activation.relu6), gate=partial(_gates.between, 0, 6))
_add(_kind, "hardtanh", *_and_in_place(activation.hardtanh), gate=_gates.between)
_add(_kind, "leaky_relu", *_and_in_place(F.leaky_relu))
_add_namesakes(_kind, "prelu elu selu gelu silu mish softplus hardsigmoid hardswish glu", activation)
_add(_kind, "log_sigmoid", activation.logsigmoid)
_add(_kind, "tanh", cd.tanh)
_add(_kind, "sigmoid expit", cd.sigmoid)
_add_namesakes(_kind, "softmax log_softmax", cd, layout=row_major)

_kind = "Reductions"
_add_namesakes(_kind, "sum mean var std", cd, layout=row_major)
_add_namesakes(_kind, "logsumexp vector_norm", composed_reductions, layout=row_major)
_add(_kind, "cosine_similarity", distance.cosine_similarity, layout=row_major)
_add(_kind, "torch.linalg.norm", composed_reductions.vector_norm, layout=row_major, prepare=_conditions.if_vector_norm)

_kind = "Elementwise"
_add_namesakes(_kind, "exp log log2 log1p erf erfc sqrt rsqrt square lerp addcmul addcdiv", cd)
_add(_kind, "reciprocal", unary.reciprocal, writable=(0,))
_add(_kind, "pow __pow__", cd.pow, prepare=_conditions.if_operands, writable=(-1,))
_add(_kind, "__rpow__", _adapters.reflected(cd.pow), prepare=_conditions.if_operands)
# On CUDA, PyTorch divides by a number by multiplying with its reciprocal.
_add(_kind, "div divide true_divide __truediv__", cd.div, prepare=_conditions.if_true_division)
_add(_kind, "__rtruediv__", _adapters.reflected(cd.div), prepare=_conditions.if_operands, writable=(0,))

_kind = "Losses"
_add(_kind, "cross_entropy_loss", _adapters.cross_entropy, layout=row_major)
_add(_kind, "nll_loss_nd", _adapters.nll_loss, layout=row_major)
_add_namesakes(_kind, "binary_cross_entropy_with_logits mse_loss l1_loss huber_loss smooth_l1_loss", _adapters)

# PyTorch's vector loops and its scalar loops choose differently.
_kind = "Choices between 0 and -0, which PyTorch makes by layout"
_add_namesakes(_kind, "maximum minimum", cd, prepare=_conditions.if_wide)
_add_namesakes(_kind, "amax amin", cd, layout=row_major, prepare=_conditions.if_wide)
_add_namesakes(_kind, "max min", cd, prepare=_conditions.if_no_indices)
_add(_kind, "clamp clip", cd.clamp, prepare=_conditions.if_tensor_bounds)
_add_namesakes(_kind, "clamp_min clamp_max", cd, prepare=_conditions.if_tensor_bounds)

_kind = "Exact in PyTorch, but the gradient is a sum"
_add(_kind, "add __add__ __radd__", cd.add, prepare=_conditions.if_scaled_or_broadcast)
_add(_kind, "sub subtract __sub__", cd.sub, prepare=_conditions.if_scaled_or_broadcast)
_add(_kind, "mul multiply __mul__ __rmul__", cd.mul, prepare=_conditions.if_broadcast)
_add(_kind, "torch.where", cd.where, prepare=_conditions.if_broadcast)
_add(_kind, "expand broadcast_to", Tensor.expand, prepare=_conditions.if_expanded, is_view=True)
_add(_kind, "expand_as", Tensor.expand, prepare=_conditions.if_expanded_as, is_view=True)
_add(_kind, "repeat", Tensor.repeat, layout=row_major, prepare=_conditions.if_differentiated)
_add(_kind, "pad", F.pad, layout=image, prepare=_conditions.if_margins_repeat)
_how = {"prepare": _conditions.if_resampled, "memory_format": _layouts.format_of_the_input}
_add(_kind, _in_each_rank("upsample_nearest"), _adapters.upsample_nearest, **_how)

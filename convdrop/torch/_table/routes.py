"""Which of PyTorch's functions convdrop computes, and with which native function.

The names are ATen's. `torch.nn.functional` checks its arguments in Python, and then calls these.
tools/operation_tables.py writes the table of docs/pytorch.md from this one.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch

import convdrop as cd
import convdrop.nn.functional as F
from convdrop._functions import (
    contractions,
    products,
    reductions,
    rounding,
    scans,
    scattering,
    transcendental,
    unary,
)
from convdrop._tensor import Tensor
from convdrop.nn._functional import (
    activation,
    attention,
    distance,
    dropout,
    grids,
    interpolation,
    likelihood_losses,
    linear,
    margin_losses,
    normalization,
    patches,
)
from convdrop.torch._calls.route import Route
from convdrop.torch._compat import native_functions, native_nn
from convdrop.torch._table import adapters, conditions, gates, layouts, streams
from convdrop.torch._table.layouts import image, row_major

NAMESPACES = torch, torch.Tensor, native_functions, native_nn, torch.special, torch.linalg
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
        for namespace in [each for each in NAMESPACES if owner in ("", getattr(each, "__name__", ""))]:
            if callable(found := getattr(namespace, name, None)):
                ROUTES[found] = Route(function, **how)
            if callable(found := getattr(namespace, in_place, None)):
                # Its target keeps its own layout, and autocast leaves a call in place alone.
                ROUTES[found] = Route(function, **how)._replace(
                    in_place=True, overwrite=overwrite, layout=None, autocast=None
                )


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
    "autocast": "lower",
    "prepare": layouts.in_the_layout_of_the_weight,
    "memory_format": layouts.format_of_the_weight,
}
_add_namesakes(_kind, _in_each_rank("conv", "conv_transpose"), F, **_how)
_add(_kind, "convolution", adapters.convolution, **_how)

_kind = "Dropout"
_add(_kind, "dropout", *_and_in_place(F.dropout), prepare=streams.if_dropping)
_add(_kind, "feature_dropout", dropout.feature_dropout, prepare=streams.if_dropping)

_kind = "Products"
_how = {"layout": row_major, "autocast": "lower"}
_add(_kind, "linear", linear.broadcasting_linear, **_how)
_add(_kind, "matmul __matmul__", cd.matmul, **_how)
_add_namesakes(_kind, "mm bmm addmm baddbmm", products, **_how)
_add(_kind, "mv", products.mv)
_add(_kind, "dot vdot", products.dot)
_add_namesakes(_kind, "tensordot bilinear", contractions, **_how)
_add(_kind, "outer ger", contractions.outer, layout=row_major, prepare=conditions.if_any_differentiated)
_add(
    _kind,
    "scaled_dot_product_attention",
    attention.grouped_attention,
    prepare=streams.with_a_stream,
    follows_first=True,
    **_how,
)

_kind = "Normalisation"
_how = {"prepare": conditions.if_eps_is_in_range, "follows_first": True}
_add(_kind, "batch_norm", adapters.batch_norm, layout=image, prepare=conditions.if_has_channels, follows_first=True)
_add(_kind, "group_norm", adapters.group_norm, layout=image, **_how)
_add(_kind, "instance_norm", adapters.instance_norm, layout=row_major, writable=(1, 2, 3, 4), **_how)
_add(_kind, "layer_norm", adapters.layer_norm, layout=row_major, **_how)
_add(_kind, "rms_norm", normalization.rms_norm, layout=row_major, **_how)
_add(_kind, "_weight_norm", normalization.weight_norm)
_add(_kind, "norm_except_dim", adapters.norm_except_dim, layout=row_major, writable=(0,))

_kind = "Pooling"
_add_namesakes(_kind, _in_each_rank("max_pool") + " adaptive_avg_pool1d", F, layout=image)
_add_namesakes(_kind, "adaptive_avg_pool2d adaptive_avg_pool3d", adapters, layout=image)
_add_namesakes(_kind, _in_each_rank("avg_pool"), F, layout=image, prepare=conditions.if_divisor_is_positive)
for _name in _in_each_rank("max_pool").split():
    _add(_kind, f"{_name}_with_indices", partial(getattr(F, _name), return_indices=True), layout=image)
_add(_kind, "max_unpool2d max_unpool3d", patches.max_unpool, autocast="float32", reads_values=True)

_kind = "Resampling"
for _names, _flags in {
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": (False, False),
    "upsample_bicubic2d": (True, False),
    "_upsample_bilinear2d_aa": (False, True),
    "_upsample_bicubic2d_aa": (True, True),
}.items():
    _prepare = update_wrapper(partial(conditions.if_interpolated, *_flags), conditions.if_interpolated)
    _add(_kind, _names, interpolation.interpolate, prepare=_prepare, memory_format=layouts.format_of_the_input)
_how = {"prepare": conditions.if_centred, "memory_format": layouts.format_of_the_input}
_add(_kind, _in_each_rank("_upsample_nearest_exact"), adapters.upsample_nearest, **_how)
_add(_kind, "grid_sampler grid_sampler_2d grid_sampler_3d", grids.grid_sample, layout=row_major, autocast="float32")
_add(_kind, "affine_grid_generator", grids.affine_grid, layout=row_major, writable=(0,))
_add(_kind, "im2col", patches.unfold, layout=row_major, prepare=conditions.if_differentiated)
_add(_kind, "col2im", patches.fold, layout=row_major)

_kind = "Writes through indices"
_how = {"layout": row_major, "reads_values": True, "follows_first": True}
_add_namesakes(_kind, "index_add index_copy scatter_add masked_scatter", scattering, **_how)
_add_namesakes(_kind, "scatter scatter_reduce", scattering, prepare=conditions.if_added, **_how)

_kind = "Activation"
_add(_kind, "relu", F.relu, Tensor.relu_, gate=gates.above_zero)
_add(_kind, "relu6", *_and_in_place(activation.relu6), gate=partial(gates.between, 0, 6))
_add(_kind, "hardtanh", *_and_in_place(activation.hardtanh), gate=gates.between)
_add(_kind, "leaky_relu", *_and_in_place(F.leaky_relu))
_add(_kind, "elu", activation.scaled_elu)
_add_namesakes(_kind, "selu celu gelu silu mish softplus hardsigmoid hardswish glu hardshrink softshrink", activation)
_add(_kind, "prelu", activation.prelu, autocast="lower")
_add(_kind, "log_sigmoid", activation.logsigmoid)
_add(_kind, "tanh", cd.tanh)
_add(_kind, "sigmoid expit", cd.sigmoid)
_add_namesakes(_kind, "softmax log_softmax", cd, layout=row_major)

_kind = "Reductions"
_add_namesakes(_kind, "sum mean var std", cd, layout=row_major)
_add_namesakes(_kind, "logsumexp vector_norm", reductions, layout=row_major)
_add(_kind, "cosine_similarity", adapters.cosine_similarity, layout=row_major)
_add_namesakes(_kind, "cumsum cumprod logcumsumexp prod", scans, layout=row_major, prepare=conditions.if_in_floats)
_add_namesakes(_kind, "pairwise_distance cdist pdist", distance, layout=row_major, autocast="float32")
_add(_kind, "torch.linalg.norm", reductions.vector_norm, layout=row_major, prepare=conditions.if_vector_norm)

_kind = "Elementwise"
_add_namesakes(_kind, "exp log log2 log1p erf erfc sqrt rsqrt", cd, takes_integers=True)
_add(_kind, "square", cd.square)
for _name in ("lerp", "addcmul", "addcdiv"):
    _add(_kind, _name, getattr(cd, _name), getattr(Tensor, f"{_name}_"))
_add_namesakes(_kind, "sin cos tan sinh cosh expm1 log10 exp2 erfinv", transcendental, takes_integers=True)
_add_namesakes(_kind, "hypot logaddexp xlogy logit", transcendental)
for _name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"):
    _add(_kind, f"a{_name} arc{_name}", getattr(transcendental, f"a{_name}"), takes_integers=True)
_add(_kind, "lgamma gammaln", transcendental.lgamma)
_add(_kind, "fmod", rounding.fmod)
_add(_kind, "remainder __mod__", cd.remainder, prepare=conditions.if_operands)
_add(_kind, "floor_divide __floordiv__", cd.floor_divide, prepare=conditions.if_operands)
_add(_kind, "round", rounding.round_to, prepare=conditions.if_to_decimals)
_add(_kind, "reciprocal", unary.reciprocal, writable=(0,), takes_integers=True)
_add(_kind, "pow __pow__", cd.pow, prepare=conditions.if_operands, writable=(-1,), takes_integers=True)
_add(_kind, "__rpow__", adapters.reflected(cd.pow), prepare=conditions.if_operands, takes_integers=True)
# On CUDA, PyTorch divides by a number by multiplying with its reciprocal.
_add(_kind, "div divide true_divide __truediv__", rounding.divide, prepare=conditions.if_operands, takes_integers=True)
_add(
    _kind,
    "__rtruediv__",
    adapters.reflected(cd.div),
    prepare=conditions.if_operands,
    writable=(0,),
    takes_integers=True,
)

_kind = "Losses"
_how = {"autocast": "float32"}
_add(_kind, "cross_entropy_loss", adapters.cross_entropy, layout=row_major, **_how)
_add(_kind, "nll_loss_nd", adapters.nll_loss, layout=row_major, **_how)
_add_namesakes(_kind, "binary_cross_entropy_with_logits mse_loss l1_loss huber_loss smooth_l1_loss", adapters, **_how)
_add_namesakes(_kind, "kl_div poisson_nll_loss", likelihood_losses, **_how)
_add_namesakes(_kind, "soft_margin_loss margin_ranking_loss", margin_losses, **_how)
_add_namesakes(_kind, "hinge_embedding_loss cosine_embedding_loss triplet_margin_loss", margin_losses, **_how)
_add(_kind, "binary_cross_entropy", likelihood_losses.binary_cross_entropy, reads_values=True, **_how)
_add_namesakes(_kind, "multi_margin_loss multilabel_margin_loss", margin_losses, reads_values=True, **_how)

# PyTorch's vector loops and its scalar loops choose differently.
_kind = "Choices between 0 and -0, which PyTorch makes by layout"
_add_namesakes(_kind, "maximum minimum", cd)
_add_namesakes(_kind, "amax amin", cd, layout=row_major)
_add_namesakes(_kind, "max min", cd, prepare=conditions.if_no_indices)
_add(_kind, "clamp clip", cd.clamp, prepare=conditions.if_tensor_bounds)
_add_namesakes(_kind, "clamp_min clamp_max", cd, prepare=conditions.if_tensor_bounds)

_kind = "Exact in PyTorch, but the gradient is a sum"
_add(_kind, "add __add__ __radd__", cd.add, prepare=conditions.if_scaled_or_broadcast)
_add(_kind, "sub subtract __sub__", cd.sub, prepare=conditions.if_scaled_or_broadcast)
_add(_kind, "mul multiply __mul__ __rmul__", cd.mul, prepare=conditions.if_broadcast_or_mixed)
_add(_kind, "__rsub__", adapters.reflected(cd.sub), prepare=conditions.if_broadcast_or_mixed)
_add(_kind, "torch.where", cd.where, prepare=conditions.if_broadcast)
_add(_kind, "expand broadcast_to", Tensor.expand, prepare=conditions.if_expanded, is_view=True)
_add(_kind, "expand_as", Tensor.expand, prepare=conditions.if_expanded_as, is_view=True)
_add(_kind, "repeat", Tensor.repeat, layout=row_major, prepare=conditions.if_differentiated)
_add_namesakes(_kind, "index_select take", scattering, prepare=conditions.if_differentiated)
_add(_kind, "gather", cd.gather, prepare=conditions.if_gathered)
_add(_kind, "embedding", scattering.embedding, prepare=conditions.if_dense_gradient)
_add(_kind, "pad", F.pad, layout=image, prepare=conditions.if_margins_repeat)
_how = {"prepare": conditions.if_resampled, "memory_format": layouts.format_of_the_input}
_add(_kind, _in_each_rank("upsample_nearest"), adapters.upsample_nearest, **_how)

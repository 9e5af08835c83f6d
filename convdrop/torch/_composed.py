"""Functions that PyTorch has and convdrop does not, made of convdrop's. Arguments are named as in PyTorch."""

from collections.abc import Sequence
from math import inf, prod, sqrt
from typing import Any

import convdrop as cd
import convdrop.nn.functional as F
from convdrop._backend import StandardFloatMode
from convdrop._core.arguments import integers
from convdrop._functions.operands import as_floats
from convdrop._functions.reductions import with_length
from convdrop._host import upload
from convdrop._ops import activation, moments
from convdrop._ops import arithmetic as ops
from convdrop._ops.inplace import update
from convdrop._ops.normalize import standardize
from convdrop._ops.operator import Operator
from convdrop._tensor import Tensor
from convdrop.nn._functional.loss import _reduced
from convdrop.nn._functional.operands import as_partner

# ATen numbers them.
REDUCTIONS = ["none", "mean", "sum"]


def _between(c: Tensor, result: Tensor, low: float, high: float) -> Tensor:
    above = activation._where_positive(c, ops.sub(result, low) if low else result)
    return activation._where_positive(above, ops.sub(high, result))


# Unlike clamp's, its gradient is 0 on the bounds. So the result is enough to go by.
_hardtanh = Operator("clamp", a=_between, low=None, high=None)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    return _hardtanh(input, min_val, max_val)


def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    return update("hardtanh_", _hardtanh, input, min_val, max_val)


def hardsigmoid(input: Tensor) -> Tensor:
    return hardtanh(input + 3, 0, 6) / 6


def hardswish(input: Tensor) -> Tensor:
    return activation.gated(input, hardsigmoid(input))


def silu(input: Tensor) -> Tensor:
    return activation.gated(input, input.sigmoid())


def mish(input: Tensor) -> Tensor:
    return activation.gated(input, F.softplus(input).tanh())


def selu(input: Tensor) -> Tensor:
    return F.elu(input, 1.6732632423543772) * 1.0507009873554805


def log_sigmoid(input: Tensor) -> Tensor:
    return -F.softplus(-input, 1, inf)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    if input.size(dim) % 2:
        raise ValueError(f"glu: axis {dim} of input {input.shape} cannot be halved. Pass one of even size.")
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


def logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    largest = input.detach().amax(dim, True) if input.numel() else input.detach().sum(dim, True)
    shift = cd.where(largest.isfinite(), largest, 0)
    total = (input - shift).exp().sum(dim, keepdim)
    return total.log() + shift.reshape(total.shape)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return F.linear(input, weight, bias)
    return input @ weight.t() if bias is None else input @ weight.t() + bias


def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = cd.bmm(batch1, batch2) * alpha
    return product.add((input if beta else input.sign()).expand(product.shape), alpha=beta)


def _trailing_axes(call: str, x: Tensor, normalized_shape: Sequence[int], **affine: Tensor | None) -> tuple[int, ...]:
    shape = integers(call, "normalized_shape", normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{call}: input {x.shape} does not end in normalized_shape={shape}. Pass its last sizes.")
    for name, each in affine.items():
        if each is not None and as_partner(call, name, each, "input", x).shape != shape:
            raise ValueError(f"{call}: {name} has shape {each.shape}. Pass one of normalized_shape={shape}.")
    return tuple(range(x.ndim - len(shape), x.ndim))


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    axes = _trailing_axes("layer_norm", input, normalized_shape, weight=weight, bias=bias)
    return standardize(input, axes, weight, bias, (1,) * axes[0] + input.shape[axes[0] :], eps)[0]


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    axes = _trailing_axes("rms_norm", input, normalized_shape, weight=weight)
    eps = {4: 2.0**-23, 8: 2.0**-52}[input.dtype.itemsize] if eps is None else eps
    scaled = moments.over_root_mean_square(as_floats("rms_norm", "input", input), axes, eps)
    return scaled if weight is None else scaled * weight


def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if not use_input_stats:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    within = tuple(range(2, input.ndim))
    with cd.no_grad():
        for running, moment in ((running_mean, input.mean), (running_var, input.var)):
            if running is not None and input.numel():
                running.lerp_(moment(within).mean(0), momentum)
    return F.group_norm(input, input.shape[1], weight, bias, eps)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = tuple([axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim])
    return with_length("weight_norm", v, g, others)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = (x1.detach() + x2.detach()).shape if x1.shape != x2.shape else x1.shape
    first, second = (x / x.norm(2, dim, True).clamp(min=eps) for x in (x1.expand(shape), x2.expand(shape)))
    return (first * second).sum(dim)


def attention_weights(
    query: Tensor, key: Tensor, attn_mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    with StandardFloatMode():
        scale = 1 / sqrt(max(query.shape[-1], 1)) if scale is None else scale
    scores = query @ key.transpose(-2, -1) * scale
    if is_causal:
        backend = scores._array.storage.backend
        rows, columns = (scores._of(upload("attention", range(size), cd.int64, backend)) for size in scores.shape[-2:])
        scores = cd.where(columns <= rows.unsqueeze(1), scores, -inf)
    if attn_mask is None or not scores.numel():
        return scores.softmax(-1)
    scores = cd.where(attn_mask, scores, -inf) if attn_mask.dtype is cd.bool else scores + attn_mask
    # As in PyTorch, a query that may look nowhere gives zeros.
    blind = scores.detach().amax(-1, True) == -inf
    return cd.where(blind, 0, cd.where(blind, 0, scores).softmax(-1))


def upsample_nearest(input: Tensor, factors: Sequence[int]) -> Tensor:
    leading, pairs = input.shape[:2], list(zip(input.shape[2:], factors, strict=True))
    spread = input.reshape(*leading, *[each for size, _ in pairs for each in (size, 1)])
    return spread.expand(*leading, *[each for pair in pairs for each in pair]).reshape(*leading, *map(prod, pairs))


def l1_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return _reduced((input - target).abs(), REDUCTIONS[reduction])


# A square that is left unselected passes on no gradient, even where it is infinite.
_square = Operator("mul", a=lambda c, a: ops.absorbing_mul(c, ops.mul(2, a)), same=None)


def _huber(input: Tensor, target: Tensor, delta: float) -> Tensor:
    size = (input - target).abs()
    near, error = size < delta, input - target
    return cd.where(near, _square(error, error) * 0.5, (size - delta / 2) * delta)


def huber_loss(input: Tensor, target: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
    if not delta > 0:
        raise ValueError(f"huber_loss: delta={delta} is out of range. Pass a positive one.")
    return _reduced(_huber(input, target, delta), REDUCTIONS[reduction])


def smooth_l1_loss(input: Tensor, target: Tensor, reduction: int = 1, beta: float = 1.0) -> Tensor:
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta={beta} is out of range. Pass one of at least 0.")
    if not beta:
        return l1_loss(input, target, reduction)
    return _reduced(_huber(input, target, beta) / beta, REDUCTIONS[reduction])

"""A call of every routed function: a function of PyTorch's tensors, and then the shapes of those."""

import torch
import torch.nn.functional as F

from torch_cases import normal

IMAGE, ROWS = (2, 4, 5, 6), (3, 5)
LABELS, MASK = torch.tensor([4, 0, 2]), torch.tensor([[True, False, True], [False, False, False], [True, True, True]])
REPEATED, SIGNS = torch.tensor([2, 0, 2, 2]), torch.tensor([1.0, -1.0, 1.0], dtype=torch.float64)
HEADS = [(2, 2, 3, 4)] * 3


def positive(x):
    return x.abs() + 0.5


def calling(name, *arguments, **options):
    return lambda *tensors: getattr(F, name)(*tensors, *arguments, **options)


def statistics(function, **options):
    """The running statistics are part of the result."""

    def call(x, weight, bias):
        mean, variance = torch.zeros(4, dtype=x.dtype), torch.full((4,), 2.0, dtype=x.dtype)
        return function(x, mean, variance, weight, bias, **options), mean, variance

    return call


def overwriting(function):
    """Gives the tensor that was written to, and not what the call returned."""

    def call(x, *others):
        target = x.clone()
        assert function(target, *others) is target
        return target

    return call


def overwriting_a_view(x):
    whole = x.clone()
    F.relu(whole[1:, ::2], inplace=True)
    return whole


def attend(x, packed, out):
    return F.multi_head_attention_forward(x, x, x, 4, 2, packed, None, None, None, False, 0.0, out, None)


CASES = {
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, padding="same"), (2, 4, 7), (3, 4, 3), (3,)),
    "conv1d, transposed input": (lambda x, w: F.conv1d(x.transpose(1, 2), w), (2, 7, 4), (3, 4, 3)),
    "conv2d": (lambda x, w: F.conv2d(input=x, weight=w, stride=2, padding=(1, 2), groups=2), IMAGE, (6, 2, 3, 3)),
    "conv2d, one sample": (F.conv2d, (4, 5, 6), (3, 4, 2, 2)),
    "conv2d, channels-last input": (lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w), IMAGE, (3, 6, 2, 2)),
    "conv2d, channels-last weight": (lambda x, w: F.conv2d(x, w.permute(0, 3, 1, 2)), IMAGE, (3, 2, 2, 4)),
    "conv2d, no samples": (F.conv2d, (0, 4, 5, 6), (3, 4, 2, 2)),
    "conv3d": (lambda x, w: F.conv3d(x, w, dilation=2), (1, 2, 4, 4, 5), (3, 2, 2, 2, 2)),
    "conv_transpose1d": (lambda x, w, b: F.conv_transpose1d(x, w, b, 2, 1, 1), (2, 4, 5), (4, 3, 3), (3,)),
    "conv_transpose2d": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 0, 2, 3), IMAGE, (4, 3, 2, 2)),
    "conv_transpose3d": (F.conv_transpose3d, (1, 2, 2, 3, 3), (2, 3, 2, 2, 2)),
    "convolution": (lambda x, w: torch.convolution(x, w, None, [2], [1], [1], False, [0], 2), IMAGE, (6, 2, 3, 3)),
    "convolution, transposed": (
        lambda x, w: torch.convolution(x, w, None, [2, 2], [1, 0], [1, 3], True, [1, 0], 2),
        IMAGE,
        (4, 2, 3, 3),
    ),
    **{
        f"{name}{rank}d": (calling(f"{name}{rank}d", 2), (2, 3, *[5] * rank))
        for name in ("max_pool", "avg_pool", "adaptive_avg_pool")
        for rank in (1, 2, 3)
    },
    **{
        f"max_pool{rank}d, indices": (
            calling(f"max_pool{rank}d", 3, 2, 1, ceil_mode=True, return_indices=True),
            (2, 3, *[4] * rank),
        )
        for rank in (1, 2, 3)
    },
    "avg_pool2d, options": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), IMAGE),
    "lp_pool2d": (lambda x: F.lp_pool2d(x, 2, 2), IMAGE),
    **{f"nearest, {rank}-D": (lambda x: F.interpolate(x, scale_factor=2), (2, 3, *[2] * rank)) for rank in (1, 2, 3)},
    "nearest, by fractions": (lambda x: F.interpolate(x, scale_factor=(1.7, 0.6)), IMAGE),
    "nearest, channels-last": (lambda x: F.interpolate(x.permute(0, 3, 1, 2), (7, 3)), IMAGE),
    "nearest, by size": (lambda x: F.interpolate(x, (15, 6)), IMAGE),
    **{
        f"pad, {mode}": (lambda x, m=mode: F.pad(x, (1, 2, 2, 0), m), IMAGE)
        for mode in ("reflect", "replicate", "circular")
    },
    "batch_norm": (statistics(F.batch_norm, training=True, momentum=0.3), IMAGE, (4,), (4,)),
    "batch_norm, eval": (statistics(F.batch_norm, eps=0.1), IMAGE, (4,), (4,)),
    "batch_norm, bare": (lambda x: F.batch_norm(x, None, None, training=True), ROWS),
    "instance_norm": (statistics(F.instance_norm), IMAGE, (4,), (4,)),
    "instance_norm, eval": (statistics(F.instance_norm, use_input_stats=False), IMAGE, (4,), (4,)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (5, 6), w, b), IMAGE, (5, 6), (5, 6)),
    "layer_norm, channels": (lambda x: F.layer_norm(x.permute(0, 2, 3, 1), [4]), IMAGE),
    "rms_norm": (lambda x, w: F.rms_norm(x, [5], w), ROWS, (5,)),
    "local_response_norm": (lambda x: F.local_response_norm(x, 2), IMAGE),
    "normalize": (F.normalize, ROWS),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 1), IMAGE, (1, 4, 1, 1)),
    "weight_norm, whole": (lambda v, g: torch._weight_norm(v, g, -1), ROWS, ()),
    "cosine_similarity": (lambda a, b: F.cosine_similarity(x1=a, x2=b), ROWS, (1, 5)),
    **{
        name: (lambda x, name=name: getattr(F, name)(x * 4), ROWS)
        for name in [
            "relu",
            "relu6",
            "hardtanh",
            "leaky_relu",
            "elu",
            "selu",
            "gelu",
            "silu",
            "mish",
            "softplus",
            "logsigmoid",
            "hardswish",
        ]
    },
    **{
        f"{name}, in place": (overwriting(lambda x, name=name: getattr(F, name)(x.mul_(4), inplace=True)), ROWS)
        for name in ["relu", "relu6", "hardtanh", "leaky_relu", "elu", "selu", "silu", "mish", "hardswish"]
    },
    "relu, in place on a view": (overwriting_a_view, ROWS),
    "hardtanh, on its bounds": (lambda x: F.hardtanh(x.round() + (x - x.detach()), -1, 1), IMAGE),
    "gelu, tanh": (lambda x: F.gelu(x, approximate="tanh"), ROWS),
    "prelu": (F.prelu, IMAGE, (4,)),
    "glu": (lambda x: F.glu(x, 1), IMAGE),
    **{
        name: (lambda x, name=name: getattr(torch, name)(positive(x)), ROWS)
        for name in [
            "exp",
            "log",
            "log2",
            "log1p",
            "erf",
            "erfc",
            "tanh",
            "sigmoid",
            "sqrt",
            "rsqrt",
            "square",
            "reciprocal",
        ]
    },
    "expit": (torch.special.expit, ROWS),
    "tanh_": (overwriting(torch.Tensor.tanh_), ROWS),
    "powers": (lambda x, y: (x**2, positive(x) ** y, 2**x, positive(x).pow(exponent=-0.7)), ROWS, (5,)),
    "divisions": (lambda x, y: (x / 3, x / y, 3 / x, torch.true_divide(x, LABELS[:, None].int() + 1)), ROWS, (5,)),
    "broadcasts": (lambda x, y: (x + y, x - y, y * x, torch.maximum(x, y), x.minimum(y)), ROWS, (5,)),
    "extremes": (lambda x: (x.amax(1), x.amin((0, 1), True), x.max(), torch.min(x)), ROWS),
    "extremes of two": (lambda x, y: (torch.max(x, y), x.min(y), x.maximum(y), torch.minimum(x, y)), ROWS, ROWS),
    "tensor bounds": (lambda x, y: (x.clamp(y, y + 1), x.clip(max=y), x.clamp_min(y), x.clamp_max(y)), ROWS, (5,)),
    "one operand twice": (lambda x: (x @ x.t(), x / positive(x) / x), ROWS),
    "where": (lambda x, y: torch.where(x > 0, x, y), ROWS, (5,)),
    "alpha": (lambda x, y: (x.add(y, alpha=0.3), torch.sub(x, y, alpha=3)), ROWS, ROWS),
    "+=": (overwriting(lambda x, y: x.__iadd__(y)), ROWS, (5,)),
    "*=": (overwriting(lambda x, y: x.__imul__(y)), ROWS, (5,)),
    "/=": (overwriting(lambda x, y: x.__itruediv__(y)), ROWS, (5,)),
    "**=": (overwriting(lambda x: x.__ipow__(3)), ROWS),
    "fused": (lambda x, y: (x.lerp(y, 0.3), x.addcmul(x, y, value=2), x.addcdiv(x, y, value=2)), ROWS, (5,)),
    "expand": (lambda x, y: (y.expand(3, -1), y.expand_as(x), torch.broadcast_to(y, size=(2, 5))), ROWS, (5,)),
    "repeat": (lambda x: x.repeat(2, 1, 3), ROWS),
    "sums": (lambda x: (x.sum(), x.sum((1, 3)), x.mean(axis=1, keepdims=True), x.permute(3, 1, 0, 2).mean(1)), IMAGE),
    "moments": (lambda x: (x.var(1), torch.std(x, (0, 1), correction=0), x.var(False), x.logsumexp(1)), ROWS),
    "norms": (lambda x: (x.norm(), x.norm(3, 1), torch.linalg.norm(x, dim=0), torch.linalg.vector_norm(x, 1)), ROWS),
    "norm, infinity": (lambda x: x.norm(float("inf"), 1), ROWS),
    "softmax": (lambda x: (F.softmax(x, 1), x.log_softmax(-1), F.softmin(x, 0), x.t().softmax(0)), ROWS),
    "linear": (F.linear, IMAGE, (3, 6), (3,)),
    "linear, a vector as the weight": (F.linear, ROWS, (5,)),
    "matmul": (lambda a, b: (a @ b, a[0].bmm(b), a[0, 0].mm(b[0])), IMAGE, (4, 6, 3)),
    "vectors": (lambda a, v: (torch.mv(a, v), v.dot(v), v.vdot(v)), ROWS, (5,)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3), (2,), ROWS, (5, 2)),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, beta=2, alpha=3), (2,), (4, 3, 5), (4, 5, 2)),
    "attention": (F.scaled_dot_product_attention, *HEADS),
    "attention, causal": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.3), *HEADS),
    "attention, masked": (lambda *qkv: F.scaled_dot_product_attention(*qkv, MASK), *HEADS),
    "attention, biased": (F.scaled_dot_product_attention, *HEADS, (3, 3)),
    "multi-head attention": (attend, (3, 2, 4), (12, 4), (4, 4)),
    **{
        f"{name}, {reduction}": (calling(name, reduction=reduction), ROWS, ROWS)
        for name in ["l1_loss", "mse_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits"]
        for reduction in ("none", "mean", "sum")
    },
    "smooth_l1_loss, beta": (lambda x, y: F.smooth_l1_loss(x, y, beta=0.6), ROWS, ROWS),
    "pos_weight": (
        lambda x: F.binary_cross_entropy_with_logits(x, normal(3, 5), normal(5), pos_weight=normal(3, 1)),
        ROWS,
    ),
    "nll_loss": (lambda x: F.nll_loss(x, LABELS, ignore_index=0, reduction="sum"), ROWS),
    "cross_entropy": (lambda x: F.cross_entropy(x, LABELS, positive(normal(5)), label_smoothing=0.1), ROWS),
    **{
        name: (lambda x, name=name: getattr(torch, name)(x.tanh() * 0.8), ROWS)
        for name in [
            "sin",
            "cos",
            "tan",
            "asin",
            "acos",
            "arctan",
            "sinh",
            "cosh",
            "asinh",
            "atanh",
            "expm1",
            "exp2",
            "erfinv",
        ]
    },
    "of positives": (lambda x: ((positive(x) + 1).acosh(), positive(x).log10(), (x.sigmoid() * 0.9).logit()), ROWS),
    "lgamma": (lambda x: (positive(x) + 1).lgamma() * 1e-5, ROWS),
    "of pairs": (lambda x, y: (x.atan2(y), x.hypot(y), x.logaddexp(y), x.xlogy(positive(y))), ROWS, (5,)),
    "remainders": (lambda x, y: (x.fmod(y), x % y, x.div(y, rounding_mode="trunc") + x), ROWS, (5,)),
    "reflected difference": (lambda x, y: y.__rsub__(x), ROWS, (5,)),
    "rounding": (lambda x: x.round(decimals=1) + x.detach() // 0.3 + x, ROWS),
    "shrinking": (lambda x: (F.celu(x, 0.5), F.hardshrink(x, 0.3), F.softshrink(x, 0.3)), ROWS),
    "scans": (lambda x: (x.cumsum(1), x.cumprod(1), x.logcumsumexp(0), x.prod(1), x.prod()), ROWS),
    "contractions": (lambda x, v: (torch.tensordot(x, x, ([0], [0])), torch.outer(v, v)), ROWS, (5,)),
    "bilinear": (F.bilinear, ROWS, (3, 2), (4, 5, 2), (4,)),
    "norm_except_dim": (lambda x: torch.norm_except_dim(x, 2, 1), IMAGE),
    "distances": (lambda x, y: F.pairwise_distance(x, y, 3), ROWS, ROWS),
    **{
        f"interpolate, {mode}, {options}": (calling("interpolate", (8, 4), mode=mode, **options), IMAGE)
        for mode in ("bilinear", "bicubic")
        for options in ({}, {"align_corners": True}, {"antialias": True})
    },
    "interpolate, centred": (calling("interpolate", scale_factor=1.7, mode="nearest-exact"), IMAGE),
    "affine_grid": (lambda theta: F.affine_grid(theta, IMAGE, False), (2, 2, 3)),
    "fold and unfold": (lambda x: F.fold(F.unfold(x, (2, 3), padding=1).square(), (5, 6), (2, 3), padding=1), IMAGE),
    "unpooling": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), IMAGE),
    "lookups": (
        lambda x: (x.index_select(1, REPEATED), x.take(REPEATED), x.gather(0, REPEATED[None]), x[REPEATED]),
        ROWS,
    ),
    "embedding": (lambda x: F.embedding(REPEATED, x), ROWS),
    "index_add": (
        lambda x, y: (x.index_add(0, REPEATED, y, alpha=2), x.index_copy(0, LABELS // 2, y[:3])),
        ROWS,
        (4, 5),
    ),
    "scatters": (
        lambda x, y: (
            x.scatter(0, REPEATED[None], y[:1, :4]),
            x.scatter_add(0, REPEATED.expand(3, 4), y[:, :4]),
            x.scatter_reduce(0, REPEATED.expand(3, 4), y[:, :4], "mean"),
            x[:, :3].masked_scatter(MASK, y),
        ),
        ROWS,
        ROWS,
    ),
    "probabilities": (lambda x: F.binary_cross_entropy(x.sigmoid(), normal(3, 5).sigmoid()), ROWS),
    "divergences": (
        lambda x, y: (F.kl_div(x, positive(y), reduction="sum"), F.poisson_nll_loss(x, positive(y), full=True)),
        ROWS,
        ROWS,
    ),
    "margins": (
        lambda x, y: (
            F.soft_margin_loss(x, SIGNS.expand(5, 3).t()),
            F.margin_ranking_loss(x, y, SIGNS[:, None]),
            F.hinge_embedding_loss(x, SIGNS[:, None]),
            F.cosine_embedding_loss(x, y, SIGNS),
            F.triplet_margin_loss(x, y, x * y),
        ),
        ROWS,
        ROWS,
    ),
}
# PyTorch has no second derivative of these.
FIRST_ORDER = {
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, padding_mode="reflection", align_corners=True),
        IMAGE,
        (2, 3, 4, 2),
    ),
    "all distances": (lambda x, y: (torch.cdist(x, y), F.pdist(x)), ROWS, (4, 5)),
    "class margins": (
        lambda x: (F.multi_margin_loss(x, LABELS), F.multilabel_margin_loss(x, (LABELS - 1).expand(5, 3).t())),
        ROWS,
    ),
}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)

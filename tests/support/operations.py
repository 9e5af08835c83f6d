"""The table of operations. Each is written once, for whichever of convdrop and PyTorch is passed as `m`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# N, C, H, W. The large one crosses a vector, a tile, a chunk of a sum and the threshold for threads.
SMALL, LARGE = (3, 4, 5, 6), (3, 20, 25, 23)
SHAPES = {
    "x": lambda n, c, h, w: (n, c, h, w),
    "signal": lambda n, c, h, w: (n, c, h * w),
    "volume": lambda n, c, h, w: (n, 2, c, h, w),
    "rows": lambda n, c, h, w: (n, c * h),
    "channel": lambda n, c, h, w: (c,),
    "column": lambda n, c, h, w: (c, 1, 1),
    "weight": lambda n, c, h, w: (w, c * h),
    "bias": lambda n, c, h, w: (w,),
    "matrix": lambda n, c, h, w: (w, h),
    "matrices": lambda n, c, h, w: (n, c, w, 3),
    "kernel": lambda n, c, h, w: (c, c // 2, 3, 2),
    "scalar": lambda n, c, h, w: (),
}
PER_SAMPLE = ("x", "signal", "volume", "rows", "matrices")


@dataclass(frozen=True)
class Operation:
    """`operands` names shapes. A name with "+" is positive, and one with "~" has few distinct values."""

    function: Callable
    operands: str = "x"
    per_sample: bool = True

    def arrays(self, size, dtype, rng):
        arrays = []
        for name in self.operands.split():
            values = rng.standard_normal(SHAPES[name.strip("+~")](*size))
            values = np.abs(values) + 0.2 if "+" in name else np.round(values) if "~" in name else values
            arrays.append(np.asarray(values, dtype))
        return arrays

    @property
    def batched(self):
        return [name.strip("+~") in PER_SAMPLE for name in self.operands.split()]


def whole(function, operands="x"):
    """An operation that mixes samples."""
    return Operation(function, operands, per_sample=False)


def method(name, *arguments, on="x", per_sample=True, **options):
    return Operation(lambda m, *x: getattr(x[0], name)(*x[1:], *arguments, **options), on, per_sample)


def functional(name, *arguments, on="x", per_sample=True, **options):
    return Operation(lambda m, *x: getattr(m.nn.functional, name)(*x, *arguments, **options), on, per_sample)


def in_place(name, *arguments, on="x"):
    return Operation(lambda m, x, *others: getattr(x * 1, name)(*others, *arguments), on)


def labels(x):
    """A class for each position, some of them -100."""
    chosen = (x.detach()[:, 0].abs() * 1000).long() % (x.shape[1] + 1)
    return chosen.masked_fill(chosen == x.shape[1], -100)


def indices(x, size):
    return (x.detach().abs() * 1000).long() % (2 * size) - size


def assigned(m, x, y):
    z = x * 1
    z[:, 1::2, -1] = y[:, 1::2, 0]
    z[:, [0, 2], :, [1, -1]] = y[:, 0, :, 0]
    z[z > 1] = 0.5
    return z


def trained_batch_norm(m, x, weight, bias):
    mean, variance = m.zeros_like(weight), m.ones_like(weight)
    return m.nn.functional.batch_norm(x, mean, variance, weight, bias, True, 0.3), mean, variance


def integers(x):
    return (x * 40).long()


UNARY = ["abs", "neg", "sign", "exp", "erf", "erfc", "tanh", "sigmoid", "relu", "round", "floor", "ceil", "square"]
OF_POSITIVES = ["log", "log2", "log1p", "sqrt", "rsqrt"]
OPERATIONS = {
    **{name: method(name) for name in UNARY},
    **{name: method(name, on="x+") for name in OF_POSITIVES},
    **{name: method(name, on="x column+") for name in ("add", "sub", "mul", "div", "remainder")},
    **{name: method(name, on="x~ x~") for name in ("eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum")},
    **{f"{name}_": in_place(f"{name}_", on="x column+") for name in ("add", "sub", "mul", "div")},
    **{
        f"{name}_": in_place(f"{name}_")
        for name in ("relu", "exp", "tanh", "sigmoid", "abs", "neg", "erf", "erfc", "round", "floor")
    },
    **{f"{name}_": in_place(f"{name}_", on="x+") for name in ("log", "sqrt", "rsqrt")},
    "clamp_": in_place("clamp_", -0.5, 1),
    "masked_fill_": Operation(lambda m, x, y: (x * 1).masked_fill_(x > 0, y).masked_fill(x < -1, 2), "x scalar"),
    "isnan and isfinite": Operation(lambda m, x: (x.log().isnan(), (1 / x).isfinite()), "x~"),
    "amin": method("amin", -1, True, on="x~"),
    "view_as and expand_as": Operation(lambda m, x, y: y.expand_as(x) * x.flatten(1).clone().view_as(x), "x column"),
    "pow_": in_place("pow_", 3),
    "lerp_": in_place("lerp_", 0.3, on="x x"),
    "addcmul_": in_place("addcmul_", on="x x x"),
    "addcdiv_": in_place("addcdiv_", on="x x x+"),
    "add with alpha": method("sub", on="x x", alpha=0.3),
    "numbers on either side": Operation(lambda m, x: (2 - x) * 3 / 7 + 1.5 / x + 2**x, "x+"),
    "floor division": Operation(lambda m, x, y: x.detach() // y.detach(), "x x"),
    "whole power": Operation(lambda m, x: x**3 + x**-2 + x**0, "x+"),
    "fractional power": Operation(lambda m, x: x**0.3 + x**0.5 + x**-0.5, "x+"),
    "tensor power": method("pow", on="x+ x"),
    "clamp": Operation(lambda m, x: x.clamp(-1, 1) + x.clamp(min=0.5) * m.clamp(x, max=0), "x~"),
    "clamp by tensors": method("clamp", on="x column scalar+"),
    "where": Operation(lambda m, x, y: m.where(x > y, x * y, y) + m.where(x < 0, 0.0, x), "x column"),
    "logic": Operation(lambda m, x: ((x > 0) & (x < 1) | ~(x > -1)) ^ (x * x > 2)),
    "integer arithmetic": Operation(lambda m, x, y: integers(x) * 3 - integers(y) // 7 + integers(x) % -5, "x x"),
    "bytes": Operation(lambda m, x: (integers(x).byte() * 7 + 200, integers(x).byte() / 255, integers(x).abs().bool())),
    "conversions": Operation(lambda m, x: (x.double(), x.long(), (x > 0).type_as(x), x.detach().float())),
    "softmax": method("softmax", 1),
    "log_softmax": method("log_softmax", -1, on="signal"),
    "sum": method("sum", (1, 3)),
    "sum of all": whole(lambda m, x: (x.sum(), (x > 0).sum(), integers(x).sum((0, 2)))),
    "mean": method("mean", (2, 3), keepdim=True),
    "var": method("var", (1, 2, 3)),
    "var by channel": method("var", (0, 2, 3), correction=0, per_sample=False),
    "std": method("std", -1, False, True),
    **{f"norm {p}": method("norm", p, (1, 3)) for p in (1, 2, 3.5, float("inf"))},
    "norm of all": method("norm", per_sample=False),
    "any and all": Operation(lambda m, x: ((x > 2).any(1), (x > -2).all(-1, True))),
    "max": method("max", 1, on="x~"),
    "min": method("min", -1, True, on="signal~"),
    "max of all": whole(lambda m, x: (x.max(), x.min(), x.argmax(), x.argmin()), "x~"),
    "amax": method("amax", (1, 2), on="x~"),
    "argmax": Operation(lambda m, x: (x.argmax(2), integers(x).argmin(1), integers(x).byte().argmax(-1)), "x~"),
    "topk": Operation(lambda m, x: (*x.topk(3, 1), *x.topk(2, largest=False))),
    "views": Operation(lambda m, x: x.permute(0, 3, 1, 2).flatten(2).transpose(1, 2).unsqueeze(1).squeeze(1)[:, 1::2]),
    "reshape": Operation(
        lambda m, x: x.contiguous().view(-1, 2, x.shape[1] // 2, *x.shape[2:]).reshape(-1, *x.shape[:0:-1])
    ),
    "t": whole(lambda m, x: x.t() * x.T, "rows"),
    "expand and repeat": Operation(lambda m, x: x[:, :1].expand(-1, 3, -1, -1).repeat(1, 2, 1, 3)),
    "flip": method("flip", (1, 3)),
    "chunk": Operation(lambda m, x: (*x.chunk(3, 2), *x.split([1, x.shape[1] - 1], 1))),
    "cat": Operation(lambda m, x, y: m.cat([x, y[:, :1], x * y], 1), "x x"),
    "stack": Operation(lambda m, x, y: m.stack([x, y, x], -2), "x x"),
    "index by lists": Operation(lambda m, x: (x[:, [2, 0, 2]], x[:, [0, 1], :, [[1], [-1]]].permute(2, 0, 1, 3))),
    "index by tensors": whole(lambda m, x, y: x[indices(y[:, 0], len(x)), 1:, indices(y[0, 0], 3)], "x signal"),
    "index by a mask": whole(lambda m, x: (x[x > 0], x[:, x[0, :, :, 0] > 0])),
    "index assignment": Operation(assigned, "x x"),
    "gather": Operation(lambda m, x: x.gather(2, indices(x, 2) + 2)),
    "mm": Operation(lambda m, x, w: x.mm(w.t()), "rows weight"),
    "addmm": Operation(lambda m, x, w, b: m.addmm(b, x, w.t(), beta=0.5, alpha=2), "rows weight bias"),
    "matmul": Operation(lambda m, x, w, v: (x @ w, x @ v, w.t() @ x.transpose(2, 3)), "x matrix bias"),
    "batched matmul": Operation(lambda m, a, b: (a @ b, m.bmm(a[:, 0], b[:, 1])), "x matrices"),
    "linear": functional("linear", on="rows weight bias"),
    "linear of more axes": Operation(lambda m, x, w: m.nn.functional.linear(x, w.t()), "x matrix"),
    "conv2d": functional("conv2d", 2, 1, 1, 2, on="x kernel channel"),
    "conv_transpose2d": functional("conv_transpose2d", 2, 1, 0, 2, on="x kernel channel"),
    "leaky_relu": functional("leaky_relu", 0.2, on="x~"),
    "prelu": functional("prelu", on="x channel"),
    "elu": functional("elu", 0.7),
    "activations in place": Operation(
        lambda m, x: m.nn.functional.leaky_relu(x * 2, 0.1, True) * m.nn.functional.elu(x + 1, 1.0, True)
    ),
    "gelu": functional("gelu"),
    "gelu by tanh": functional("gelu", approximate="tanh"),
    "softplus": functional("softplus", 2, 3),
    "pad with a constant": functional("pad", (1, 2, -1, 3, 2, 0), value=0.5),
    **{f"pad by {mode}": functional("pad", (3, 2, 0, 4), mode) for mode in ("reflect", "replicate", "circular")},
    "max_pool1d": functional("max_pool1d", 4, 3, 1, 2, True, on="signal"),
    "max_pool2d": functional("max_pool2d", 3, 2, 1, on="x~", return_indices=True),
    "max_pool3d": functional("max_pool3d", 2, on="volume"),
    "avg_pool1d": functional("avg_pool1d", 4, 3, 2, True, on="signal"),
    "avg_pool2d": functional("avg_pool2d", 3, (2, 1), 1, count_include_pad=False),
    "avg_pool3d": functional("avg_pool3d", 2, divisor_override=3, on="volume"),
    "adaptive_avg_pool1d": functional("adaptive_avg_pool1d", 7, on="signal"),
    "adaptive_avg_pool2d": functional("adaptive_avg_pool2d", (None, 8)),
    "adaptive_avg_pool3d": functional("adaptive_avg_pool3d", 1, on="volume"),
    "batch_norm in training": whole(trained_batch_norm, "x channel channel"),
    "batch_norm without weights": functional("batch_norm", None, None, training=True, on="rows", per_sample=False),
    "batch_norm in evaluation": Operation(
        lambda m, x, mean, var, *affine: m.nn.functional.batch_norm(x, mean.detach(), var.detach(), *affine),
        "x channel channel+ channel channel",
    ),
    "group_norm": Operation(lambda m, x, *affine: m.nn.functional.group_norm(x, 2, *affine), "x channel channel"),
    "group_norm without weights": functional("group_norm", 4, on="signal"),
    "cross_entropy": Operation(lambda m, x: m.nn.functional.cross_entropy(x, labels(x), reduction="none"), "rows"),
    "cross_entropy with weights": whole(
        lambda m, x, w: m.nn.functional.cross_entropy(x, labels(x), w.detach(), label_smoothing=0.1), "x channel+"
    ),
    "cross_entropy of probabilities": whole(
        lambda m, x, p, w: m.nn.functional.cross_entropy(x, p.softmax(1), w.detach(), label_smoothing=0.2),
        "x x channel+",
    ),
    "nll_loss": whole(lambda m, x: m.nn.functional.nll_loss(x, labels(x), reduction="sum")),
    "mse_loss": functional("mse_loss", on="x x", per_sample=False),
    "binary_cross_entropy_with_logits": Operation(
        lambda m, x, y, w, p: m.nn.functional.binary_cross_entropy_with_logits(
            x * 5, y.sigmoid(), w.detach(), reduction="none", pos_weight=p.detach()
        ),
        "x x column+ bias+",
    ),
}


def evaluate(m, operation, tensors, orders):
    """The outputs, then the operands' derivatives of each order. Each scalar is a sum over the samples."""
    inputs = [tensor.requires_grad_() for tensor in tensors]
    result = operation.function(m, *inputs)
    levels = [list(result) if isinstance(result, tuple) else [result]]
    for _ in range(orders):
        varying = [value for value in levels[-1] if value.requires_grad]
        if not varying:
            break
        total = sum(
            (value * (value + (value * value + 1).sqrt() * (at + 0.3))).sum() for at, value in enumerate(varying)
        )
        levels.append(list(m.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)))
    return [[value.detach().cpu().numpy() for value in level] for level in levels]

"""The computations behind golden.json. Their operands come from the project's own stream."""

from collections.abc import Callable, Iterator
from math import inf, ldexp
from typing import Any

from convdrop import _creation, nn, optim
from convdrop._core.dtypes import DType, float32, float64
from convdrop._functions import scans, transcendental
from convdrop._functions.shapes import cat
from convdrop._random import Generator, next_draw
from convdrop._tensor import Tensor
from convdrop.autograd import grad
from convdrop.nn import functional as F

Results = Iterator[tuple[str, Tensor]]
Values = Callable[[tuple[int, ...], int], Tensor]

DTYPES = (float32, float64)
# The input's shape, the weight's, and the other arguments.
CONVOLUTIONS: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "dense": ((3, 20, 17, 19), (35, 20, 3, 3), {"padding": 1}),
    "strided": ((2, 3, 45, 44), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "pointwise": ((2, 70, 20, 20), (40, 70, 1, 1), {}),
    "depthwise": ((3, 24, 25, 36), (24, 1, 3, 3), {"padding": 1, "groups": 24}),
    "grouped and dilated": ((2, 12, 900), (18, 4, 5), {"padding": 4, "dilation": 3, "groups": 3}),
    "volume": ((1, 5, 9, 12, 14), (9, 5, 2, 3, 3), {"stride": (1, 1, 2), "padding": 1}),
    "wide depthwise": ((2, 32, 11, 30), (32, 1, 7, 7), {"padding": 3, "groups": 32}),
    "small groups": ((2, 32, 11, 30), (32, 4, 3, 3), {"padding": 1, "groups": 8}),
    "first layer": ((2, 1, 11, 30), (32, 1, 3, 3), {"padding": 1}),
}
# Other kernels take each layout.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    " with channels last": lambda x: (
        x.permute(0, *range(2, x.ndim), 1).contiguous().permute(0, -1, *range(1, x.ndim - 1))
    ),
}
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        name: getattr(Tensor, name)
        for name in ("exp", "log", "log2", "log1p", "rsqrt", "erf", "erfc", "tanh", "sigmoid")
    },
    **{name: getattr(F, name) for name in ("relu", "leaky_relu", "elu", "gelu", "softplus")},
    "gelu by tanh": lambda x: F.gelu(x, "tanh"),
    "pow": lambda x: x.abs() ** (x % 3 - 1) + x**5,
    "rounding": lambda x: x.round() + x.floor() * 3 + x.ceil() * 7 + x.clamp(-9, 9).long(),
    "sin and cos": lambda x: transcendental.sin(x) + transcendental.cos(x * x.square()),
    "atan2": lambda x: transcendental.atan2(x, x.flip(0)),
    "hyperbolic": lambda x: transcendental.sinh(x / 64) + transcendental.asinh(x) + transcendental.expm1(-x.abs()),
    "erfinv and lgamma": lambda x: transcendental.erfinv(x.tanh() * 0.99) + transcendental.lgamma(x),
    "cumsum": lambda x: scans.cumsum(x, 0),
}
LAYERS: dict[str, Callable[[Tensor], Tensor]] = {
    "max_pool2d": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 5),
    "batch_norm": lambda x: F.batch_norm(x, None, None, x[0, :, 0, 0], x[0, :, 0, 1], training=True),
    "group_norm": lambda x: F.group_norm(x, 3, x[0, :, 0, 0], x[0, :, 0, 1]),
    "softmax": lambda x: x.softmax(1),
    "std and norm": lambda x: x.std((1, 3)) + x.norm(3, (1, 3)),
    "matmul": lambda x: x @ x.transpose(2, 3),
    "topk and indexing": lambda x: x.topk(3).values[:, [1, 1, 0, 1]],
    "cross_entropy": lambda x: F.cross_entropy(x, x.argmin(1), label_smoothing=0.1),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy_with_logits(x, x.flip(0).sigmoid()),
}
RESCALED: dict[str, Callable[[Tensor], Tensor]] = {
    "std and norms": lambda x: x.std(2) + x.norm(2, 2) + x.norm(3, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True, eps=0),
    "group_norm": lambda x: F.group_norm(x, 3),
}


def _convolutions(values: Values) -> Results:
    for name, (input_shape, weight_shape, options) in CONVOLUTIONS.items():
        for layout, lay_out in LAYOUTS.items():
            x, w = lay_out(values(input_shape, 0)).requires_grad_(), lay_out(values(weight_shape, 1)).requires_grad_()
            y = getattr(F, f"conv{x.ndim - 2}d")(x, w, values(weight_shape[:1], 3), **options)
            passes = y, *grad(y, (x, w), lay_out(values(y.shape, 2)))
            for part, result in zip(("forward", "input gradient", "weight gradient"), passes, strict=True):
                yield f"{name} {part}{layout}", result


def _sums_and_draws(values: Values) -> Results:
    x = values((5, 6, 50, 61), 0)
    yield "sum of all", x.sum()
    yield "sum by channel", x.sum((0, 2, 3))
    for name, function in (("elements", F.dropout), ("channels", F.dropout2d)):
        yield f"dropout of {name}", function(x, 0.3, generator=Generator(7), sample_offset=3)
    for draw in (_creation.rand, _creation.randn):
        yield f"draw {draw.__name__}", draw(10_001, dtype=x.dtype, device=x.device, generator=Generator(7))


def _with_two_derivatives(function: Callable[[Tensor], Tensor], x: Tensor, values: Values) -> Tensor:
    levels = [function(x.requires_grad_())]
    for call in (5, 6):
        weighted = (levels[-1] + x.mean()) * values(levels[-1].shape, call)
        levels += grad(weighted.square().sum(), x, create_graph=True)
    return cat([level.flatten() for level in levels])


def _functions_and_layers(values: Values) -> Results:
    spread = values((3001,), 0) * (values((3001,), 1) * 2).exp()
    for name, function in FUNCTIONS.items():
        x = spread.detach().requires_grad_()
        y = function(x)
        yield name, cat([y, *grad(y, x, values(x.shape, 2))])
    for name, function in LAYERS.items():
        yield name, _with_two_derivatives(function, values((2, 18, 11, 13), 0), values)


def _extremes(values: Values) -> Results:
    """The inputs on which a plain sum, square or product would go wrong."""
    x, w = values((2, 7300, 3, 4), 0), values((2, 7300, 3, 3), 1)
    yield "long forward", F.conv2d(x, w, padding=(1, 0))
    yield "long input gradient", F.conv_transpose2d(x[:1, :, :2, :1], w.transpose(0, 1))
    yield "long window", F.avg_pool1d(x.flatten(1), 87_000, 300)
    few = values((2,), 2).requires_grad_()
    chosen = (x[0].flatten() > 1).long()
    yield "long scatter", grad(few[chosen], few, x[1].flatten())[0]

    rows, huge = values((8, 5000), 0), ldexp(1, 70 if x.dtype is float32 else 600)
    yield (
        "means of nearly equal elements",
        cat([(rows * size + rows[:, :1] * 1e4).mean(1) for size in (0, 1e-4, 1e-12)]),
    )
    sizes = _creation.tensor([huge, 1, 1 / huge], dtype=x.dtype, device=x.device)
    for name, function in RESCALED.items():
        z = (values((2, 3, 70), 0) * sizes[:, None]).requires_grad_()
        y = function(z)
        yield f"rescaled {name}", cat([y.flatten(), grad(y, z, values(y.shape, 2))[0].flatten()])

    z = (_creation.tensor([-inf, inf, -huge, huge], dtype=x.dtype, device=x.device)).requires_grad_()
    y = F.gelu(z) + F.gelu(z, "tanh") + F.binary_cross_entropy_with_logits(z, z.detach().sigmoid(), reduction="none")
    yield "infinite inputs", cat([y, *grad(y, z, values(z.shape, 2))])


def _training(values: Values) -> Results:
    optimizers: dict[str, Callable[[list[Tensor]], optim.Optimizer]] = {
        "SGD": lambda parameters: optim.SGD(parameters, 0.1, 0.9, weight_decay=0.01, nesterov=True),
        "Adam": lambda parameters: optim.Adam(parameters, 0.1, weight_decay=0.01, amsgrad=True),
        "AdamW": lambda parameters: optim.AdamW(parameters, 0.1),
    }
    for name, make in optimizers.items():
        weight = nn.init.kaiming_uniform_(values((30, 11), 0), 0.2, generator=Generator(2))
        optimizer = make([weight])
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 7)
        for step in range(5):
            weight.grad = values(weight.shape, step)
            nn.utils.clip_grad_norm_(weight, 10)
            optimizer.step()
            schedule.step()
        yield name, weight


def results(dtype: DType, device: str) -> Results:
    def values(shape: tuple[int, ...], call: int) -> Tensor:
        generator = Generator(1)
        for _ in range(call):
            next_draw(generator)
        return _creation.randn(shape, dtype=dtype, device=device, generator=generator)

    for group in (_convolutions, _sums_and_draws, _functions_and_layers, _training, _extremes):
        yield from group(values)

"""The operations between a network's layers, each at three sizes that real networks give it."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import convdrop.torch as bridge
from workloads.program_operations import Call, noise

Shape = tuple[int, ...]
Function = Callable[..., torch.Tensor]
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

RESNET = (4, 2048, 7, 7), (4, 128, 28, 28), (4, 256, 56, 56)
MOBILENET = (1, 96, 14, 14), (4, 384, 14, 14), (4, 144, 56, 56)
EFFICIENTNET = (1, 1152, 7, 7), (4, 240, 28, 28), (4, 96, 112, 112)
STEMS = (64, 16, 14, 14), (1, 64, 112, 112), (4, 64, 112, 112)
VAE = (1, 128, 32, 32), (1, 128, 64, 64), (1, 64, 128, 128)
UNET = (1, 64, 6, 6, 6), (1, 16, 24, 24, 24), (1, 16, 48, 48, 48)
VOCODER = (1, 256, 256), (1, 128, 1024), (1, 32, 16384)
CONVNEXT = (4, 7, 7, 768), (4, 14, 14, 384), (4, 56, 56, 96)
TOKENS = (1, 74, 384), (4, 197, 384), (1, 1500, 384)
HIDDEN = (1, 74, 1536), (1, 197, 1536), (4, 28, 28, 768)
SCORES = (1, 6, 74, 74), (1, 6, 197, 197), (1, 1, 1024, 1024)
HEADS = (1, 6, 197, 64), (1, 1, 1024, 128), (1, 6, 1500, 64)
LOGITS = (64, 1000), (256, 1000), (64, 32000)
MASKS = (8, 4, 64, 64), (4, 21, 64, 64), (2, 2, 48, 48, 48)
IMAGES = (16, 1, 64, 64), (4, 3, 128, 128), (4, 3, 256, 256)
WEIGHTS = (64, 64, 3, 3), (384, 1536), (512, 512, 3, 3)


class Operation(NamedTuple):
    # From the input, the function and its other operands that take a gradient.
    make: Callable[[torch.Tensor], tuple[Any, ...]]
    shapes: tuple[Shape, ...]
    has_channels: bool = False


def other(x: torch.Tensor) -> torch.Tensor:
    """Other values, in the same layout."""
    return torch.empty_like(x).copy_(noise(x.numel() + 1)[1:].view(x.shape))


def plain(function: Function, *arguments: Any, **options: Any) -> Callable[[torch.Tensor], tuple[Any, ...]]:
    return lambda x: (lambda x: function(x, *arguments, **options),)


def affine(function: Function, axis: int) -> Callable[[torch.Tensor], tuple[Any, ...]]:
    return lambda x: (function, *noise(2, x.shape[axis]).unbind())


def batch_norm(training: bool, x: torch.Tensor) -> tuple[Any, ...]:
    mean, variance, weight, bias = (each.clone() for each in noise(4, x.shape[1]))
    variance = variance.abs() + 0.5
    return lambda x, weight, bias: F.batch_norm(x, mean, variance, weight, bias, training), weight, bias


def against(loss: Function, target_of: Function) -> Callable[[torch.Tensor], tuple[Any, ...]]:
    return lambda x: (partial(loss, target=target_of(x)),)


def labels(x: torch.Tensor) -> torch.Tensor:
    return (noise(len(x), *x.shape[2:]).abs() * 1e5).long() % x.shape[1]


OPERATIONS = {
    "relu": Operation(plain(F.relu), RESNET),
    "relu6": Operation(plain(F.relu6), MOBILENET),
    "leaky_relu": Operation(plain(F.leaky_relu, 0.1), VOCODER),
    "prelu": Operation(lambda x: (F.prelu, noise(x.shape[1])), RESNET, True),
    "elu": Operation(plain(F.elu), VOCODER),
    "gelu": Operation(plain(F.gelu), HIDDEN),
    "gelu, tanh": Operation(plain(F.gelu, approximate="tanh"), HIDDEN),
    "silu": Operation(plain(F.silu), VAE),
    "mish": Operation(plain(F.mish), VAE),
    "hardswish": Operation(plain(F.hardswish), MOBILENET),
    "hardsigmoid": Operation(plain(F.hardsigmoid), MOBILENET),
    "sigmoid": Operation(plain(torch.sigmoid), EFFICIENTNET),
    "tanh": Operation(plain(torch.tanh), VOCODER),
    "softplus": Operation(plain(F.softplus), VOCODER),
    "glu": Operation(plain(F.glu), HIDDEN),
    "batch_norm, eval": Operation(partial(batch_norm, False), RESNET, True),
    "batch_norm, training": Operation(partial(batch_norm, True), RESNET, True),
    "layer_norm": Operation(affine(lambda x, w, b: F.layer_norm(x, w.shape, w, b), -1), CONVNEXT),
    "group_norm": Operation(affine(lambda x, w, b: F.group_norm(x, 32, w, b), 1), VAE, True),
    "instance_norm": Operation(affine(lambda x, w, b: F.instance_norm(x, weight=w, bias=b), 1), UNET, True),
    "rms_norm": Operation(lambda x: (lambda x, w: F.rms_norm(x, w.shape, w), noise(x.shape[-1])), TOKENS),
    "max_pool2d": Operation(plain(F.max_pool2d, 3, 2, 1), STEMS, True),
    "max_pool3d": Operation(plain(F.max_pool3d, 2), UNET, True),
    "avg_pool2d": Operation(plain(F.avg_pool2d, 2), STEMS, True),
    "adaptive_avg_pool2d": Operation(plain(F.adaptive_avg_pool2d, 1), EFFICIENTNET, True),
    "softmax": Operation(plain(F.softmax, -1), SCORES),
    "log_softmax": Operation(plain(F.log_softmax, -1), LOGITS),
    "attention": Operation(lambda x: (F.scaled_dot_product_attention, other(x), other(x).flip(2)), HEADS),
    "interpolate, nearest": Operation(plain(F.interpolate, scale_factor=2), VAE, True),
    "interpolate, bilinear": Operation(plain(F.interpolate, scale_factor=2, mode="bilinear"), VAE, True),
    "bias": Operation(lambda x: (torch.add, noise(x.shape[-1])), TOKENS),
    "layer scale": Operation(lambda x: (torch.mul, noise(x.shape[-1])), CONVNEXT),
    "channel gate": Operation(lambda x: (torch.mul, noise(*x.shape[:2], 1, 1)), EFFICIENTNET, True),
    "mean square": Operation(plain(lambda x: x.square().mean()), IMAGES),
    "mse_loss": Operation(against(F.mse_loss, other), IMAGES),
    "l1_loss": Operation(against(F.l1_loss, other), IMAGES),
    "smooth_l1_loss": Operation(against(F.smooth_l1_loss, other), IMAGES),
    "binary_cross_entropy_with_logits": Operation(
        against(F.binary_cross_entropy_with_logits, lambda x: (other(x) > 0).float()), IMAGES
    ),
    "cross_entropy": Operation(against(F.cross_entropy, labels), LOGITS),
    "cross_entropy, by pixel": Operation(against(F.cross_entropy, labels), MASKS, True),
}
OPTIMISERS = {
    "SGD": partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
    "AdamW": torch.optim.AdamW,
    "AdamW, fused": partial(torch.optim.AdamW, fused=True),
}


class Case(NamedTuple):
    name: str
    shape: Shape
    is_channels_last: bool = False

    def __str__(self) -> str:
        return f"{self.name} of {'x'.join(map(str, self.shape))}{', channels last' * self.is_channels_last}"


CASES = {
    str(case): case
    for case in [
        *[
            Case(name, shape, is_last)
            for name, operation in OPERATIONS.items()
            for is_last in (False, True)[: 1 + operation.has_channels]
            for shape in operation.shapes
        ],
        *[Case(name, shape) for name in OPTIMISERS for shape in WEIGHTS],
    ]
}


def described() -> list[tuple[str, str, int, bool]]:
    """Each case's title, its row in the table, its input's number of elements, and whether it has gradients."""
    return [
        (title, case.name + ", channels last" * case.is_channels_last, prod(case.shape), case.name in OPERATIONS)
        for title, case in CASES.items()
    ]


def step_of(name: str, shape: Shape) -> Call:
    """On four weights that start at 0, so that what is checked is the step itself."""
    weights = [torch.zeros(shape, requires_grad=True) for _ in range(4)]
    for weight in weights:
        weight.grad = noise(*shape)
    step = OPTIMISERS[name](weights).step
    return lambda: step() or weights[0].detach()


def prepared(title: str, with_gradients: bool, is_routed: bool) -> Call:
    """With gradients, the call is the forward pass and then the backward one.

    As with a converted model, only the forward pass is then in the routed scope. Without, the scope stays open.
    """
    (bridge.enable if is_routed and not with_gradients else bridge.disable)()
    name, shape, is_channels_last = CASES[title]
    if name in OPTIMISERS:
        return step_of(name, shape)
    x = noise(*shape)
    x = x.contiguous(memory_format=CHANNELS_LAST[x.dim()]) if is_channels_last else x
    function, *others = OPERATIONS[name].make(x)
    if not with_gradients:
        return partial(function, x, *others)
    cotangent = other(function(x, *others))
    function = bridge.enabled()(function) if is_routed else function
    leaves = [each.clone().requires_grad_() for each in (x, *others)]

    def both_passes() -> Any:
        for leaf in leaves:
            leaf.grad = None
        function(*leaves).backward(cotangent)
        return leaves[0].grad

    return both_passes

"""The operations that `enable` adds to a converted model's, at the sizes that programs.py gives them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

Call = Callable[[], torch.Tensor]


def noise(*shape: int) -> torch.Tensor:
    """NumPy's, so that it is the same with routing and without."""
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))


def with_gradient(function: Callable[..., torch.Tensor], x: torch.Tensor, *weights: torch.Tensor) -> Call:
    cotangent = noise(*function(x.requires_grad_()).shape)
    return lambda: torch.autograd.grad(function(x), [x, *weights], cotangent)[0]


def spread_of(draw: Callable[[torch.Tensor], torch.Tensor]) -> Call:
    """The two libraries draw other numbers, with one distribution."""
    weight = torch.empty(512, 256, 7)
    return lambda: torch.from_numpy(np.array(draw(weight).numpy()[:32].std()))


def recurrent(kind: type[nn.RNNBase]) -> Call:
    layer, lengths = kind(384, 256, 2, bidirectional=True), [*range(298, 150, -10), 150]
    for weight in layer.parameters():
        weight.data = noise(*weight.shape) / 20

    def run(x: torch.Tensor) -> torch.Tensor:
        return layer(nn.utils.rnn.pack_padded_sequence(x, lengths))[0].data

    return with_gradient(run, noise(298, 16, 384), *layer.parameters())


def ctc() -> Call:
    lengths, targets = torch.arange(298, 138, -10), (noise(16, 50).abs() * 100).long() % 28 + 1
    return with_gradient(lambda x: F.ctc_loss(x.log_softmax(2), targets, lengths, lengths // 6), noise(298, 16, 29))


def magnitudes(sound: torch.Tensor) -> torch.Tensor:
    return torch.stft(sound, 1024, 256, window=torch.hann_window(1024), return_complex=True).abs()


def optimiser(**options: Any) -> Call:
    weights = [nn.Parameter(noise(*shape)) for shape in [(256, 256, 7), (256,), (128, 128, 3, 3), (128,), (64, 32, 27)]]
    for weight in weights:
        weight.grad = noise(*weight.shape)
    step = torch.optim.AdamW(weights, **options).step
    return lambda: step() or weights[0].detach()


def sampling(mode: str) -> Call:
    theta = torch.eye(3, 4)[None] + noise(1, 3, 4) / 10
    grid = F.affine_grid(theta, [1, 1, 64, 64, 64], align_corners=False)
    return partial(F.grid_sample, noise(1, 1, 64, 64, 64), grid, mode, "reflection", False)


def in_bfloat16() -> Call:
    x, weight = noise(1500, 384).bfloat16(), noise(1536, 384).bfloat16()
    return lambda: F.linear(x, weight)[:8].float()


OPERATIONS: dict[str, Callable[[], Call]] = {
    "normal_ of 512x256x7": lambda: spread_of(lambda weight: weight.normal_(0, 0.1)),
    "kaiming_uniform_ of 512x256x7": lambda: spread_of(nn.init.kaiming_uniform_),
    "AdamW on five tensors": optimiser,
    "AdamW, fused": partial(optimiser, fused=True),
    "GRU, two layers both ways, packed": partial(recurrent, nn.GRU),
    "LSTM, the same": partial(recurrent, nn.LSTM),
    "CTC of 298x16x29": ctc,
    "stft of 2x8192 by 1024, and abs": lambda: with_gradient(magnitudes, noise(2, 8192)),
    "grid_sample of 64x64x64, linear": partial(sampling, "bilinear"),
    "grid_sample, nearest": partial(sampling, "nearest"),
    "cumsum of 100x10": lambda: partial(torch.cumsum, noise(100, 10), 1),
    "sin of 1500x192": lambda: partial(torch.sin, noise(1500, 192)),
    "attention of 6x1500x64": lambda: partial(F.scaled_dot_product_attention, *[noise(1, 6, 1500, 64)] * 3),
    "linear of 1500x384 in bfloat16": in_bfloat16,
}


def prepared(name: str) -> Call:
    return OPERATIONS[name]()

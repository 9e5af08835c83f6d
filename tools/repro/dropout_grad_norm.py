"""Report 1: the weight gradients of a Conv1d + PReLU stack grow when dropout follows each block."""

import argparse
from collections.abc import Iterator
from typing import Any

import harness
import numpy as np
from harness import Finding, Setting

import convdrop as cd
from convdrop.diagnostics import gradient_norms

P, CHANNELS, KERNELS = 0.5, (4, 16, 32, 64), (3, 3, 2)
PREDICTED = (1 / (1 - P)) ** (len(KERNELS) / 2)

EXPLANATION = f"""
Inverted dropout keeps a mean, and multiplies a second moment by 1 / (1 - p). Each weight's gradient meets all three
dropouts, on the way forward or on the way back. So under a fixed upstream gradient its norm grows by 2^1.5 =
{PREDICTED:.2f}, and it is still the true derivative of the masked network. PyTorch 0.3.1 showed no rise because its
F.dropout defaulted to training=False, and did nothing.

The theory does not explain why the report's ratios (2.3, 4.0 and 6.4) rise from layer to layer: it predicts one ratio
for all. It also leaves out biases, which earlier dropouts do not scale, and a loss whose own gradient grows with the
output's variance. The rows without a verdict show those two. The report's data and loss are not available.
"""


class UnmaskedBackward(cd.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: cd.Tensor) -> cd.Tensor:
        return cd.nn.functional.dropout(x, P)

    @staticmethod
    def backward(ctx: Any, grad: cd.Tensor) -> cd.Tensor:
        return grad / (1 - P)


class Stack:
    def __init__(self, setting: Setting, seed: int, bias: bool) -> None:
        self.setting, self.seed, m = setting, seed, setting.m
        m.manual_seed(seed)
        layers = zip(CHANNELS, CHANNELS[1:], KERNELS, strict=False)
        self.blocks = m.nn.ModuleList(m.nn.Sequential(m.nn.Conv1d(*sizes, bias=bias), m.nn.PReLU()) for sizes in layers)
        self.blocks.to(setting.device, m.float64)
        self.x, self.upstream = (
            m.randn(4, *shape, dtype=m.float64, device=setting.device) for shape in ((4, 32), (64, 27))
        )

    def loss(self, dropout: bool, squared: bool = False) -> Any:
        x, m = self.x, self.setting.m
        m.manual_seed(self.seed + 2**32)  # the same masks at every call
        for block in self.blocks:
            x = block(x)
            if dropout:
                x = UnmaskedBackward.apply(x) if self.setting.faulty else m.nn.functional.dropout(x, P)
        return (x * (x if squared else self.upstream)).sum()

    def norms(self, dropout: bool, squared: bool) -> list[float]:
        self.blocks.zero_grad()
        self.loss(dropout, squared).backward()
        return list(gradient_norms({at: block[0].weight for at, block in enumerate(self.blocks)}).values())

    def error_of_slope(self, step: float = 1e-7) -> float:
        """Along the first weight's own gradient, against a central difference."""
        weight = self.blocks[0][0].weight
        (slope,) = self.setting.m.autograd.grad(self.loss(True), weight)
        losses = []
        for move in (step, -2 * step):
            weight.data += slope / slope.norm() * move
            losses.append(self.loss(True).item())
        return abs((losses[0] - losses[1]) / (2 * step) / slope.norm().item() - 1)


def draw(norms: np.ndarray, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes, layers = figure.subplots(), np.arange(1, 4)
    for shift, label, each in ((-0.1, "dropout off", norms[:, 0]), (0.1, "dropout on", norms[:, 1])):
        axes.plot(np.tile(layers + shift, len(each)), each.ravel(), ".", alpha=0.4, label=label)
    axes.plot(layers + 0.1, np.sqrt((norms[:, 0] ** 2).mean(0)) * PREDICTED, "k_", markersize=30, label="predicted")
    axes.set(xticks=layers, xlabel="convolution", ylabel="weight gradient norm, for each seed", yscale="log")
    axes.legend(markerscale=0.7)
    figure.savefig(path, dpi=100)


def check(setting: Setting) -> Iterator[Finding]:
    seeds = range(max(setting.options.seeds, 1))
    variants = [("", False, False), ("with biases", True, False), ("with a squared loss", False, True)]
    for label, bias, squared in variants[: 1 if setting.faulty else None]:
        stacks = (Stack(setting, seed, bias) for seed in seeds)
        norms = np.array([[stack.norms(dropout, squared) for dropout in (False, True)] for stack in stacks])
        off, on = np.sqrt((norms**2).mean(0))
        if label:
            yield Finding(label, f"ratios {', '.join(f'{ratio:.2f}' for ratio in on / off)}", None)
            continue
        for layer, (before, after) in enumerate(zip(off, on, strict=True), 1):
            observed = f"norm {before:.2f} off, {after:.2f} on: {after / before:.2f}x, against {PREDICTED:.2f}x"
            yield Finding(
                f"conv {layer}, {len(seeds)} seeds", observed, bool(abs(after / before / PREDICTED - 1) < 0.1)
            )
        if setting.options.plot and setting.m is cd and not setting.faulty:
            draw(norms, setting.options.plot)
    error = Stack(setting, 0, True).error_of_slope()
    yield Finding("finite differences", f"relative error {error:.0e}", error < 1e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50, help="under 10 or so, chance can fail the check")
    parser.add_argument("--plot", metavar="FILE", help="draw the norms (needs matplotlib)")
    harness.run(parser, check, "a dropout whose backward pass forgets the mask", EXPLANATION)

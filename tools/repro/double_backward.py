"""Report 3 (pytorch#4460): the second derivative of convolution was broken on CUDA, where nothing tested it."""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import harness
import numpy as np
from harness import Finding, Setting

import convdrop as cd

# The input's shape, the weight's, the stride and the groups.
LAYERS = {
    "depthwise": ((1, 2, 3, 3), (2, 1, 2, 2), 1, 2),
    "grouped": ((1, 4, 2, 2), (2, 2, 2, 2), 1, 2),
    "strided": ((1, 1, 4, 5), (2, 1, 2, 3), 2, 1),
}

EXPLANATION = """
PyTorch's hand-written rule read a bias gradient that did not exist, dropped `groups`, and passed a transposed weight
to a kernel that refused it. convdrop has no second-order rule to get wrong: its three convolution primitives are each
other's derivatives, share one geometry and take any strides, and the engine checks every gradient's count and shape.
Each row compares whole Jacobians with central differences, in float64.
"""


class RightOnce(cd.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: cd.Tensor, weight: cd.Tensor, options: dict[str, int]) -> cd.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options = options
        return cd.nn.functional.conv2d(x, weight, **options)

    @staticmethod
    def backward(ctx: Any, grad: cd.Tensor) -> tuple[cd.Tensor, cd.Tensor, None]:
        x, weight = ctx.saved_tensors
        by_input = cd.nn.grad.conv2d_input(x.shape, weight.detach(), grad, **ctx.options)
        return by_input, cd.nn.grad.conv2d_weight(x, weight.shape, grad, **ctx.options), None


def right_once(x: cd.Tensor, weight: cd.Tensor, bias: cd.Tensor | None = None, **options: int) -> cd.Tensor:
    return RightOnce.apply(x, weight, options) + (0 if bias is None else bias[:, None, None])


def check(setting: Setting) -> Iterator[Finding]:
    rng, m = np.random.default_rng(0), setting.m
    for (name, (input_shape, weight_shape, stride, groups)), biased in itertools.product(LAYERS.items(), (False, True)):
        x, weight, bias = (
            setting.tensor(rng.standard_normal(each)) for each in (input_shape, weight_shape[::-1], weight_shape[:1])
        )
        inputs = tuple(each.requires_grad_() for each in (x, weight.permute(3, 2, 1, 0), bias)[: 2 + biased])
        function = partial(right_once if setting.faulty else m.nn.functional.conv2d, stride=stride, groups=groups)
        first, second = (
            each(function, inputs, raise_exception=False) for each in (m.autograd.gradcheck, m.autograd.gradgradcheck)
        )
        case = f"{name}, {'with' if biased else 'no'} bias, weight strides {inputs[1].stride()}"
        yield Finding(case, f"first {['wrong', 'right'][first]}, second {['wrong', 'right'][second]}", first and second)


if __name__ == "__main__":
    control = "a backward pass that is right, but takes the weight for a constant"
    harness.run(argparse.ArgumentParser(description=__doc__), check, control, EXPLANATION)

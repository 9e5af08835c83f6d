"""Report 4 (pytorch/extension-cpp): the LLTM example's custom Function returned a bias gradient of the wrong shape."""

import argparse
from collections.abc import Iterator
from typing import Any

import harness
import numpy as np
from harness import Finding, Setting

EXPLANATION = """
The example returned (1, 384) for a bias of (384,). Its fix then returned (15,) for the checkers' bias of (1, 15).
An engine that quietly reshapes a gradient hides such a slip, and worse ones that merely broadcast. convdrop's engine
checks the count, shape, dtype and device of every gradient, and names the Function, the argument and both shapes.
"""


def lltm(m: Any, keepdim: bool, lenient: bool) -> Any:
    class LLTM(m.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any, weight: Any, bias: Any, old_h: Any, old_cell: Any) -> tuple[Any, Any]:
            joined = m.cat([old_h, x], dim=1)
            first, second, third = m.addmm(bias, joined, weight.t()).chunk(3, dim=1)
            entry, outlet, candidate = first.sigmoid(), second.sigmoid(), m.nn.functional.elu(third)
            cell = old_cell + candidate * entry
            ctx.save_for_backward(joined, weight, bias, entry, outlet, candidate, cell.tanh())
            return cell.tanh() * outlet, cell

        @staticmethod
        def backward(ctx: Any, by_h: Any, by_cell: Any) -> tuple[Any, ...]:
            joined, weight, bias, entry, outlet, candidate, squashed = ctx.saved_tensors
            by_cell = by_cell + by_h * outlet * (1 - squashed**2)
            by_first = by_cell * candidate * entry * (1 - entry)
            by_second = by_h * squashed * outlet * (1 - outlet)
            by_third = by_cell * entry * (candidate.clamp(max=0) + 1)
            by_gates = m.cat([by_first, by_second, by_third], dim=1)
            by_joined, by_bias, size = by_gates @ weight, by_gates.sum(0, keepdim=keepdim), entry.shape[1]
            by_bias = by_bias.reshape(bias.shape) if lenient else by_bias
            return by_joined[:, size:], by_gates.t() @ joined, by_bias, by_joined[:, :size], by_cell

    return LLTM.apply


def check(setting: Setting) -> Iterator[Finding]:
    def inputs(bias_shape: tuple[int, ...]) -> tuple[Any, ...]:
        rng, state = np.random.default_rng(0), bias_shape[-1] // 3
        shapes = (2, 1), (3 * state, state + 1), bias_shape, (2, state), (2, state)
        return tuple(setting.tensor(rng.standard_normal(shape)).requires_grad_() for shape in shapes)

    for shape, returned in (((384,), (1, 384)), ((1, 15), (15,))):
        try:
            sum(lltm(setting.m, len(returned) == 2, setting.faulty)(*inputs(shape))).sum().backward()
            message = "accepted silently"
        except RuntimeError as error:
            message = f"refused: {error}".replace("backward of ", "")
        helpful = all(word in message for word in ("LLTM", "bias", str(shape), str(returned)))
        yield Finding(f"{returned} for {shape}", message.split(". ")[0], helpful)
    for shape in ((6,), (1, 6)):
        passes = setting.m.autograd.gradcheck(
            lltm(setting.m, len(shape) == 2, setting.faulty), inputs(shape), raise_exception=False
        )
        yield Finding(f"{shape} for {shape}", f"gradcheck {'passes' if passes else 'fails'}", passes)


if __name__ == "__main__":
    control = "the gradient is reshaped to fit before the engine sees it"
    harness.run(argparse.ArgumentParser(description=__doc__), check, control, EXPLANATION)

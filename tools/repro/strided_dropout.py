"""Report 5 (pytorch#47552): dropout scrambled the values of an input that was not contiguous."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import harness
import numpy as np
from harness import Finding, Setting

EXPLANATION = """
The kernel read its input through the strides, but wrote the output as though that were row-major. In convdrop, both
go through their own strides, and the mask follows the logical index alone. A dense input keeps its strides. Any other
gives a dense output with its axes in the same order. At p = 1e-12 every value must survive, in its own place.
"""


def dropout(setting: Setting, x: Any, p: float) -> Any:
    y = setting.m.nn.functional.dropout(x, p)
    if not setting.faulty:
        return y
    order = sorted(range(y.ndim), key=lambda axis: -y.stride(axis))
    return y.contiguous().view([y.shape[axis] for axis in order]).permute(np.argsort(order).tolist())


def numbered(setting: Setting, *shape: int) -> Any:
    return setting.tensor(np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape))


def permutations(setting: Setting, shape: tuple[int, ...], fill: float | None = None) -> Iterator[Any]:
    """Each order of four axes in memory, with the start and the end of the allocation shifted by 0 or 1."""
    for order, (before, after) in itertools.product(
        itertools.permutations(range(4)), itertools.product((0, 1), repeat=2)
    ):
        memory = numbered(setting, before + int(np.prod(shape)) + after)
        memory = memory if fill is None else memory.fill_(fill)
        yield (
            memory[before : len(memory) - after]
            .view([shape[axis] for axis in order])
            .permute(np.argsort(order).tolist())
        )


def check(setting: Setting) -> Iterator[Finding]:
    setting.m.manual_seed(0)
    cases = {
        "the report's slice": (numbered(setting, 2, 3, 3, 6).permute(0, 3, 1, 2)[:, :3], (27, 1, 9, 3)),
        "a transposed matrix": (numbered(setting, 3, 4).t(), (1, 4)),
        "every second column": (numbered(setting, 3, 4)[:, ::2], (2, 1)),
    }
    for name, (x, strides) in cases.items():
        y = dropout(setting, x, 1e-12)
        moved = int((y != x).sum())
        yield Finding(
            name, f"strides {x.stride()} give {y.stride()}; {moved} values move", y.stride() == strides and not moved
        )

    pairs = [(x, dropout(setting, x, 1e-12)) for x in permutations(setting, (2, 3, 4, 5))]
    for what, count in (
        ("values", sum(setting.m.equal(x, y) for x, y in pairs)),
        ("strides", sum(x.stride() == y.stride() for x, y in pairs)),
    ):
        yield Finding("24 permutations x 4 shifts", f"{count} of {len(pairs)} keep their {what}", count == len(pairs))
    for p in (0.3, 0.5, 0.7):
        shape = (6, 12, 16, 20)
        worst = max(abs(dropout(setting, x, p).mean().item() - 1) for x in permutations(setting, shape, fill=1))
        allowed = 4.5 * (p / (1 - p) / np.prod(shape)) ** 0.5  # standard deviations
        yield Finding(
            f"the mean of ones at p = {p}",
            f"off by at most {worst:.3f}; chance allows {allowed:.3f}",
            bool(worst < allowed),
        )


if __name__ == "__main__":
    control = "the output is written as though it were row-major"
    harness.run(argparse.ArgumentParser(description=__doc__), check, control, EXPLANATION)

"""Convolution layers, and operands that every library builds alike."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

PASSES = ("forward", "input gradient", "weight gradient")
LAYOUTS = ("default", "channels-last")


def operand(shape: list[int], layout: str, dtype: str, seed: int) -> np.ndarray:
    """Aligned to a cache line, as each library's own arrays are."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    flat = memory[-memory.ctypes.data % 64 :][:size].view(dtype)
    np.random.default_rng(seed).standard_normal(dtype=dtype, out=flat)
    return (
        flat.reshape(shape) if layout == "default" else np.moveaxis(flat.reshape(shape[0], *shape[2:], shape[1]), -1, 1)
    )


@dataclass(frozen=True)
class Layer:
    name: str
    input: list[int]
    weight: list[int]
    stride: int | list[int]
    padding: int | list[int]
    dilation: int | list[int]
    groups: int
    transposed: bool

    @property
    def rank(self) -> int:
        return len(self.input) - 2

    @property
    def steps(self) -> list[list[int]]:
        """The stride, padding and dilation of each axis."""
        return [[v] * self.rank if isinstance(v, int) else v for v in (self.stride, self.padding, self.dilation)]

    @property
    def options(self) -> dict[str, object]:
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}

    @property
    def function(self) -> str:
        return f"conv{'_transpose' * self.transposed}{self.rank}d"

    @property
    def output(self) -> list[int]:
        axes = list(zip(self.input[2:], self.weight[2:], *self.steps, strict=True))
        if self.transposed:
            sizes = [(n - 1) * s - 2 * p + (k - 1) * d + 1 for n, k, s, p, d in axes]
            return [self.input[0], self.weight[1] * self.groups, *sizes]
        return [self.input[0], self.weight[0], *[(n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, p, d in axes]]

    @property
    def flops(self) -> int:
        """Padded taps count, whether or not a library skips them."""
        return 2 * math.prod(self.input if self.transposed else self.output) * math.prod(self.weight[1:])

    @property
    def elements(self) -> int:
        return sum(math.prod(shape) for shape in (self.input, self.weight, self.output))

    def operands(self, layout: str, dtype: str) -> list[np.ndarray]:
        """The input, the weight and the output gradient."""
        return [
            operand(shape, layout, dtype, seed) for seed, shape in enumerate((self.input, self.weight, self.output))
        ]


def load_layers(name: str) -> dict[str, Layer]:
    rows = json.loads(Path(__file__).with_name(f"{name}.json").read_text())
    return {row["name"]: Layer(**row) for row in rows}

"""Seeded convolutions and matrix products of the kinds that real models have.

A kind draws its sizes from those of published models. A draw is thrown away only for its size, never for its speed.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from workloads.layers import Layer, operand

Option = TypeVar("Option")

CASES = 500
# A case takes from some tens of microseconds to a few milliseconds.
LEAST_FLOPS, LEAST_ELEMENTS = 10_000_000, 200_000  # one of the two is enough
MOST_FLOPS, MOST_ELEMENTS = 300_000_000, 2_500_000

WIDTHS = 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512
FEATURES = 128, 256, 384, 512, 768, 1000, 1024, 1280, 1536, 2048, 3072
SIDES = 7, 8, 14, 16, 20, 28, 32, 40, 56, 64, 112
BATCHES = 1, 1, 1, 2, 4, 8


def sliced(shape: list[int], how: str, seed: int) -> np.ndarray:
    """An operand that is part of a larger array, as `chunk`, a crop or a step leaves it."""
    whole, index = list(shape), [slice(None)] * len(shape)
    if how == "channels":
        whole[1], index[1] = 2 * shape[1], slice(shape[1], None)
    elif how == "crop":
        whole[2:], index[2:] = [size + 4 for size in shape[2:]], [slice(2, -2)] * len(shape[2:])
    elif how == "step":
        whole[2:], index[2:] = [2 * size for size in shape[2:]], [slice(None, None, 2)] * len(shape[2:])
    elif how == "columns":
        whole[-1], index[-1] = 3 * shape[-1], slice(shape[-1], 2 * shape[-1])
    elif how == "transposed":
        return sliced([*shape[:-2], shape[-1], shape[-2]], "whole", seed).swapaxes(-1, -2)
    elif how == "heads":
        return sliced([shape[1], shape[0], shape[2]], "whole", seed).swapaxes(0, 1)
    return operand(whole, "default", "float32", seed)[tuple(index)]


@dataclass(frozen=True)
class Convolution(Layer):
    """Its name says how its input is sliced."""

    def operands(self, layout: str, dtype: str) -> list[np.ndarray]:
        return [sliced(self.input, self.name, 0), sliced(self.weight, "whole", 1), sliced(self.output, "whole", 2)]

    def __str__(self) -> str:
        options = [f"{name}={value}" for name, value in self.options.items() if value != (name != "padding")]
        shapes = ["x".join(map(str, shape)) for shape in (self.input, self.weight)]
        return f"{self.function}({', '.join(shapes + options)})" + f", {self.name}" * (self.name != "whole")


@dataclass(frozen=True)
class Product:
    """`left @ right`. `linear` is the case of a right operand that is transposed."""

    left: list[int]
    right: list[int]
    left_is: str = "whole"
    right_is: str = "whole"

    @property
    def output(self) -> list[int]:
        return [*self.left[:-1], self.right[-1]]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output) * self.left[-1]

    @property
    def elements(self) -> int:
        return sum(math.prod(shape) for shape in (self.left, self.right, self.output))

    def operands(self) -> list[np.ndarray]:
        return [
            sliced(self.left, self.left_is, 0),
            sliced(self.right, self.right_is, 1),
            sliced(self.output, "whole", 2),
        ]

    def __str__(self) -> str:
        sides = (self.left, self.left_is), (self.right, self.right_is)
        return " @ ".join("x".join(map(str, shape)) + f" ({how})" * (how != "whole") for shape, how in sides)


Case = Convolution | Product


def convolution(
    batch: int, channels: tuple[int, int], size: list[int], kernel: int | list[int], **options: Any
) -> Convolution:
    """The padding keeps the size unless it is given."""
    kernel = [kernel] * len(size) if isinstance(kernel, int) else kernel
    fields = {"name": "whole", "stride": 1, "dilation": 1, "groups": 1, "transposed": False, **options}
    padding = [(taps - 1) * fields["dilation"] // 2 for taps in kernel]
    fields.setdefault("padding", padding if len(set(padding)) > 1 else padding[0])
    first, second = channels if fields["transposed"] else channels[::-1]
    return Convolution(input=[batch, channels[0], *size], weight=[first, second // fields["groups"], *kernel], **fields)


class Draws:
    """One method for each kind."""

    def __init__(self, seed: str) -> None:
        self.fraction = random.Random(seed).random  # the one method whose sequence Python promises to keep

    def pick(self, *options: Option) -> Option:
        return options[int(self.fraction() * len(options))]

    def plane(self) -> list[int]:
        return [self.pick(*SIDES)] * 2

    def widths(self) -> tuple[int, int]:
        width = self.pick(*WIDTHS)
        return width, self.pick(width, width, 2 * width, width // 2)

    def dense(self) -> Case:
        kernel = self.pick(3, 3, 3, 5, 7, [1, 7], [7, 1])
        channels = self.pick(self.widths(), self.widths(), (3, self.pick(16, 32, 64)), (self.pick(32, 64), 3))
        return convolution(self.pick(*BATCHES), channels, self.plane(), kernel, stride=self.pick(1, 1, 2))

    def pointwise(self) -> Case:
        width = self.pick(*WIDTHS)
        channels = self.pick((width, width), (width, 4 * width), (4 * width, width), (width, 6 * width))
        return convolution(self.pick(*BATCHES), channels, self.plane(), 1, stride=self.pick(1, 1, 1, 2))

    def depthwise(self) -> Case:
        width, kernel = self.pick(*WIDTHS) * self.pick(1, 3), self.pick(3, 3, 5, 7)
        options = {"stride": self.pick(1, 1, 2), "padding": self.pick(kernel // 2, kernel // 2, 0), "groups": width}
        return convolution(self.pick(*BATCHES), (width, width), self.plane(), kernel, **options)

    def grouped(self) -> Case:
        groups = self.pick(2, 3, 4, 8, 16, 32)
        width = groups * self.pick(4, 8, 16, 24, 32)
        options = {"stride": self.pick(1, 1, 2), "groups": groups}
        return convolution(self.pick(*BATCHES), (width, width), self.plane(), self.pick(3, 3, 1), **options)

    def large_kernel(self) -> Case:
        kernel, width = self.pick(9, 11, 13, 15, 21, 27, 31), self.pick(*WIDTHS)
        channels, groups = self.pick(
            ((width, width), width), ((width, width), width), ((3, 3), 3), ((3, 32), 1), ((32, 3), 1)
        )
        shape = self.pick(kernel, kernel, kernel, [1, kernel], [kernel, 1])
        return convolution(self.pick(*BATCHES), channels, self.plane(), shape, groups=groups)

    def one_dimension(self) -> Case:
        length, kernel = self.pick(64, 100, 256, 500, 1024, 4096, 16000), self.pick(1, 3, 3, 5, 7, 11)
        options = self.pick({}, {"stride": 2}, {"dilation": self.pick(2, 3, 5, 16, 64, 512)})
        return convolution(self.pick(*BATCHES), self.widths(), [length], kernel, **options)

    def long_kernel(self) -> Case:
        """Filter banks and Fourier bases on samples, and depthwise or grouped filters on frames."""
        batch, width = self.pick(*BATCHES), self.pick(64, 128, 256, 512)
        if self.fraction() < 0.5:
            kernel = self.pick(64, 128, 251, 400, 512, 1024)
            channels, stride = (1, self.pick(1, 4, 40, 80, kernel + 2)), self.pick(1, 10, kernel // 4, kernel // 2)
            return convolution(batch, channels, [self.pick(4000, 16000, 48000)], kernel, stride=stride)
        kernel, groups = self.pick(15, 31, 41, 75, 128, 256, 1024), self.pick(width, width, 16)
        return convolution(batch, (width, width), [self.pick(100, 250, 500, 1024)], kernel, groups=groups)

    def dilated(self) -> Case:
        channels = self.widths()
        options = {"dilation": self.pick(2, 2, 4, 6, 12, 18)}
        if self.fraction() < 0.3:
            channels, options["groups"] = (channels[0], channels[0]), channels[0]
        return convolution(self.pick(*BATCHES), channels, [self.pick(14, 28, 33, 56, 65)] * 2, 3, **options)

    def patches(self) -> Case:
        """The stride equals the kernel."""
        kernel = self.pick(2, 2, 4, 4, 7, 8, 14, 16, 32)
        image = self.pick(1, 3, 3, 4), self.pick(64, 96, 192, 384, 768)
        channels = self.widths() if kernel <= 8 and self.fraction() < 0.6 else image
        size = [kernel * self.pick(4, 7, 8, 14, 16, 28, 56)] * 2
        return convolution(self.pick(*BATCHES), channels, size, kernel, stride=kernel, padding=0)

    def transposed(self) -> Case:
        width, rank = self.pick(*WIDTHS), self.pick(1, 2)
        stride = self.pick(2, 4, 5, 8, 10, 16, 64, 256) if rank == 1 else self.pick(2, 2, 2, 4, 8, 16)
        kernel = stride * self.pick(1, 2, 2, 4 if rank == 1 else 2)
        outputs = 1 if stride > 16 else self.pick(width // 2, width // 2, width, 3, 21)
        size = [self.pick(32, 100, 256, 1000)] if rank == 1 else self.plane()
        options = {"stride": stride, "padding": (kernel - stride) // 2, "transposed": True}
        return convolution(self.pick(*BATCHES), (width, outputs), size, kernel, **options)

    def odd_channels(self) -> Case:
        odd = 1, 3, 5, 7, 13, 17, 19, 21, 33, 58, 67, 91, 116, 131, 255, 257
        size = [self.pick(13, 17, 19, 26, 35, 38, 75)] * 2
        return convolution(self.pick(*BATCHES), (self.pick(*odd), self.pick(*odd)), size, self.pick(1, 3, 3))

    def unit_plane(self) -> Case:
        """Squeeze and excitation, classifiers, and a kernel that covers its plane."""
        width, kernel = self.pick(*FEATURES), self.pick(1, 1, 1, 1, 3, 4)
        channels = self.pick((width, width // 4), (width // 4, width), (width, 1000), (width, width // 16))
        size, padding = self.pick((kernel, 0), (1, 1)) if kernel == 3 else (kernel, 0)
        return convolution(self.pick(1, 1, 4, 8, 32, 64), channels, [size] * 2, kernel, padding=padding)

    def volume(self) -> Case:
        width = self.pick(8, 16, 32, 64)
        channels, size = self.pick((1, width), (width, width), (width, 2 * width)), self.pick(6, 8, 12, 16, 24, 32)
        kernel = self.pick(3, 3, 1, [1, 3, 3], [3, 1, 1])
        return convolution(self.pick(1, 1, 2), channels, [size] * 3, kernel, stride=self.pick(1, 1, 2))

    def sliced(self) -> Case:
        if self.fraction() < 0.3:
            rows, depth = self.pick(16, 50, 197, 512), self.pick(*FEATURES)
            hows = self.pick(("columns", "transposed"), ("whole", "columns"), ("transposed", "whole"))
            return Product([rows, depth], [depth, self.pick(*FEATURES)], *hows)
        channels, how = self.widths(), self.pick("channels", "crop", "step")
        groups = self.pick(1, 1, 1, math.gcd(*channels))
        return convolution(self.pick(*BATCHES), channels, self.plane(), self.pick(1, 3), name=how, groups=groups)

    def linear(self) -> Case:
        rows, depth = self.pick(16, 32, 49, 64, 77, 128, 197, 256, 784), self.pick(*FEATURES)
        return Product(
            [rows, depth], [depth, self.pick(*FEATURES)], right_is=self.pick("transposed", "transposed", "whole")
        )

    def thin(self) -> Case:
        """One of the three sides is short."""
        short, wide, other = self.pick(1, 1, 2, 3, 4, 8, 10), self.pick(*FEATURES), self.pick(*FEATURES)
        rows, depth, columns = self.pick(*[(short, wide, other)] * 2, (wide, short, other), (wide, other, short))
        return Product([rows, depth], [depth, columns], right_is=self.pick("transposed", "transposed", "whole"))

    def batched(self) -> Case:
        """The two products of attention, with whole heads or with views of one projection."""
        batch, keys, width = (
            self.pick(4, 6, 8, 12, 16, 48, 192),
            self.pick(16, 49, 64, 77, 128, 197, 512),
            self.pick(32, 64, 80),
        )
        queries, how = self.pick(keys, keys, keys, 1), self.pick("whole", "heads")
        if self.fraction() < 0.5:
            return Product([batch, queries, width], [batch, width, keys], how, "transposed")
        return Product([batch, queries, keys], [batch, keys, width], "whole", how)


KINDS: dict[str, Callable[[Draws], Case]] = {
    draw.__name__: draw
    for draw in (
        *(Draws.dense, Draws.pointwise, Draws.depthwise, Draws.grouped, Draws.large_kernel, Draws.one_dimension),
        *(Draws.long_kernel, Draws.dilated, Draws.patches, Draws.transposed, Draws.odd_channels, Draws.unit_plane),
        *(Draws.volume, Draws.sliced, Draws.linear, Draws.thin, Draws.batched),
    )
}


def has_its_size(case: Case) -> bool:
    is_enough = case.flops >= LEAST_FLOPS or case.elements >= LEAST_ELEMENTS
    return min(case.output) > 0 and is_enough and case.flops <= MOST_FLOPS and case.elements <= MOST_ELEMENTS


def cases(seed: int) -> list[tuple[str, Case]]:
    """Each with its kind. The kinds take turns."""
    found = []
    for index in range(CASES):
        kind, draws = list(KINDS)[index % len(KINDS)], Draws(f"{seed} {index}")
        while not has_its_size(case := KINDS[kind](draws)):
            pass
        found.append((kind, case))
    return found

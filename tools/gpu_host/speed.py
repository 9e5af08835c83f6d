"""Times dropout, whole ResNets or the benchmark's layers against PyTorch's CUDA build. check.py runs it.

A time is that of a queue of calls and one wait, so it holds each library's Python as well as its kernels.
"""

import argparse
import contextlib
import importlib.util
import io
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from resnets import resnet, training_step

import convdrop as cd
from convdrop._backend import backend_for
from convdrop._backend.cuda.conv.micro_kernel import THIN_TILES, TILES
from convdrop._backend.cuda.launch import Budget
from engines.layers import Convdrop, Torch
from workloads.layers import LAYOUTS, PASSES, Layer, load_layers, operand

Call = Callable[[], Any]
KERNELS = [*(tile.name for tile in TILES[4] + THIN_TILES[4]), "direct", "depthwise"]


class Bench:
    def __init__(self, rehearsal: bool) -> None:
        self.ours, self.theirs, self.rehearsal = Convdrop(1), Torch(1), rehearsal
        self.torch = self.theirs.library
        self.torch.backends.cudnn.allow_tf32 = self.torch.backends.cuda.matmul.allow_tf32 = False
        self.torch.backends.cudnn.benchmark = True
        self.queue = backend_for("speed", "cuda").queue

    def microseconds(self, call: Call, rounds: int = 3) -> float:
        """The best of a few queues of about 5 ms. Both libraries use one context, so one wait serves either."""

        def timed(count: int) -> float:
            cd.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                call()
            cd.cuda.synchronize()
            return (time.perf_counter() - start) / count

        timed(1)
        once = timed(1)
        return 1e6 * (once if once > 0.002 else min(timed(math.ceil(0.005 / once)) for _ in range(rounds)))

    def pair(self, values: np.ndarray) -> tuple[Any, Any]:
        """On a GPU the two tensors are one memory, which also tries the import."""
        if self.rehearsal:
            return cd.from_numpy(values).to("cuda"), self.torch.from_numpy(values)
        theirs = self.torch.from_numpy(values).cuda()
        return cd.as_tensor(theirs), theirs

    def check(self, name: str, ours: Any, theirs: Any) -> None:
        """On a GPU PyTorch reads our memory, which also tries the export."""
        found = self.torch.as_tensor(ours.cpu().numpy() if self.rehearsal else ours, device=theirs.device)
        error = float((found - theirs).norm() / theirs.norm())
        if not error < 1e-3:
            raise SystemExit(f"{name}: the two libraries differ by {error:.1e}")

    def convolution(self, layer: Layer, layout: str) -> Iterator[tuple[float, float, float, str]]:
        """For each pass: our time, PyTorch's, and the best time and name among our kernels when each is forced."""
        operands = list(zip(*map(self.pair, layer.operands(layout, "float32")), strict=True))
        for which in PASSES:
            ours, theirs = (
                self.call(library, layer, which, *own)
                for library, own in zip((self.ours, self.theirs), operands, strict=True)
            )
            self.check(f"{layer.name} {layout} {which}", ours(), theirs())
            times, forced = (self.microseconds(ours), self.microseconds(theirs)), []
            # A dense layer could take seconds in the kernels for narrow ones.
            for kernel in KERNELS[: None if layer.weight[1] <= 8 else -2]:
                self.queue.budget = Budget(kernel=kernel)
                forced.append((self.microseconds(ours, 1), kernel))
            self.queue.budget = Budget()
            yield *times, *min(forced)

    @staticmethod
    def call(library: Any, layer: Layer, which: str, x: Any, w: Any, g: Any) -> Call:
        if which != "forward":
            return library.gradient(layer, which, x, w, g)
        function, options = getattr(library.functional, layer.function), layer.options
        return lambda: function(x, w, **options)

    def layers(self) -> Iterator[str]:
        yield "Microseconds, convdrop / PyTorch. In brackets: a kernel that beats the planner's choice by 15%.\n"
        yield f"| Layer | Layout | {' | '.join(PASSES)} |\n{'| --- ' * (2 + len(PASSES))}|"
        ratios: dict[str, list[float]] = {which: [] for which in PASSES}
        for layer in load_layers("conv_layers").values():
            for layout in LAYOUTS:
                cells = []
                results = self.convolution(shrunk(layer) if self.rehearsal else layer, layout)
                for which, (ours, theirs, best, kernel) in zip(PASSES, results, strict=True):
                    ratios[which].append(theirs / ours)
                    cells.append(f"{ours:.0f} / {theirs:.0f}" + f" ({kernel}: {best:.0f})" * (1.15 * best < ours))
                yield f"| {layer.name} | {layout} | {' | '.join(cells)} |"
        ratios["all"] = [ratio for each in ratios.values() for ratio in each]
        means = ", ".join(f"{which} {statistics.geometric_mean(each):.2f}x" for which, each in ratios.items())
        yield f"\nSpeed over cuDNN's, geometric mean (aim: 0.6x or more): {means}."

    def dropout(self) -> Iterator[str]:
        yield f"| Dropout | Microseconds | PyTorch's | A copy's | Over the copy (aim: 1.2x or less) |\n{'| --- ' * 5}|"
        for layout in LAYOUTS:
            shape = [1, 4, 8, 8] if self.rehearsal else [64, 64, 112, 112]
            ours, theirs = self.pair(operand(shape, layout, "float32", 0))
            calls = (
                lambda ours=ours: self.ours.functional.dropout(ours, 0.3),
                lambda theirs=theirs: self.theirs.functional.dropout(theirs, 0.3),
                theirs.clone,
            )
            own, other, copy = map(self.microseconds, calls)
            yield f"| {tuple(ours.shape)}, {layout} | {own:.0f} | {other:.0f} | {copy:.0f} | {own / copy:.2f}x |"

    def twins(self, depth: int) -> tuple[Any, Any]:
        """Ours and PyTorch's, with the same weights."""
        self.torch.manual_seed(0)
        ours, theirs = (resnet(library, depth, 2 if self.rehearsal else 64) for library in (cd, self.torch))
        ours.load_state_dict(theirs.state_dict())
        return ours.to("cuda"), theirs.to("cpu" if self.rehearsal else "cuda")

    def resnets(self) -> Iterator[str]:
        yield f"| Model | Microseconds | Eager PyTorch's | Speed |\n{'| --- ' * 4}|"
        size, batch = (32, 2) if self.rehearsal else (224, 32)
        (ours, theirs), images = self.twins(50), self.pair(operand([1, 3, size, size], "default", "float32", 0))
        frozen, eager = cd.freeze(ours.eval()), self.torch.no_grad()(theirs.eval().forward)
        self.check("ResNet-50", frozen(images[0]), eager(images[1]))
        if not cd.equal(frozen(images[0]).cpu(), ours.cpu()(images[0].cpu()).detach()):
            raise SystemExit("the frozen ResNet-50 does not have the CPU's bits")
        own, other = self.microseconds(lambda: frozen(images[0])), self.microseconds(lambda: eager(images[1]))
        yield f"| Frozen ResNet-50, batch 1 (aim: 1.0x or more) | {own:.0f} | {other:.0f} | {other / own:.2f}x |"

        operands = operand([batch, 3, size, size], "default", "float32", 0), np.arange(batch)
        sides = zip((cd, self.torch), self.twins(18), *map(self.pair, operands), strict=True)
        own, other = (self.microseconds(training_step(*side)) for side in sides)
        yield f"| ResNet-18 training step, batch {batch} | {own:.0f} | {other:.0f} | {other / own:.2f}x |"
        with contextlib.redirect_stdout(io.StringIO()) as profile:
            frozen.profile(images[0])
        yield f"\n```\n{profile.getvalue()}```"


def shrunk(layer: Layer) -> Layer:
    """Small enough for the stand-in."""
    groups = min(layer.groups, 4)
    first, second = min(layer.weight[0] // layer.groups, 12) * groups, min(layer.weight[1], 12)
    shape = [
        1,
        first if layer.transposed else second * groups,
        *(min(size, 12 if layer.rank < 3 else 4) for size in layer.input[2:]),
    ]
    return replace(layer, input=shape, weight=[first, second, *layer.weight[2:]], groups=groups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["dropout", "resnets", "layers"])
    parser.add_argument("table", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="small cases against PyTorch on the CPU; no times")
    options = parser.parse_args()
    if importlib.util.find_spec("torch") is None:
        raise SystemExit("PyTorch is not installed. Install its CUDA build for this Python.")
    bench = Bench(options.rehearse)
    versions, lines = f"PyTorch {bench.torch.__version__}", getattr(bench, options.part)()
    if options.rehearse:
        print(f"{versions}: {len(list(lines))} lines of times are withheld, since the stand-in's say nothing of a GPU")
        return
    if not bench.torch.cuda.is_available():
        raise SystemExit(f"{versions} cannot use CUDA. Install its CUDA build.")
    with options.table.open("w", buffering=1) as table:
        print(f"## Speed on {cd.cuda.get_device_name()}: {options.part}\n", file=table)
        print(f"{versions}, cuDNN {bench.torch.backends.cudnn.version()}, float32, TF32 off.\n", file=table)
        for line in lines:
            print(line, file=table)
    print("Its table is below.")


if __name__ == "__main__":
    main()

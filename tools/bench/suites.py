"""The measurements. Each prints its own table, and checks the values that it timed."""

import math
import re
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import median

import numpy as np
from neighbours import beside_a_busy_process, only_cpus, together
from networks import NETWORKS
from report import Cell, check, heading, row, summarise
from workers import KEEP_MEMORY, LIMIT_TO_AVX2, Worker, race
from workloads import LAYOUTS, PASSES, Layer, load_layers, operand

LAYERS = load_layers("conv_layers")
# The first of each in the list: dense 3x3, 1x1, grouped, depthwise, 1-D and 3-D.
KINDS = ["resnet-3x3-56", "resnet-1x1-expand", "resnext-grouped", "mobilenet-depthwise", "text-conv1d", "unet-conv3d"]
CONVERTED = [
    ("ResNet-18 inference", 1),
    ("ResNet-18 inference", 4),
    ("MobileNetV1 training step", 8),
    ("MobileNetV2 training step", 8),
]
SHARED = {
    "Small CNN": ("Convdrop", "small_cnn"),
    "CNN, batch 64": ("Convdrop", "network", "CNN training step, batch 64"),
    "Small CNN in PyTorch, converted": ("Torch", "converted_small_cnn"),
    "Small CNN in PyTorch, as it is": ("Torch", "small_cnn"),
}


class Bench(ExitStack):
    def __init__(self, threads: int, rounds: int, pattern: str, other: Path | None = None) -> None:
        super().__init__()
        self.threads, self.rounds, self.pattern, self.other = threads, rounds, pattern, other
        self.cells: list[Cell] = []

    def start(self, library: str, threads: int | None = None, **environment: str) -> Worker:
        return self.enter_context(Worker(library, threads or self.threads, **environment))

    @cached_property
    def ours(self) -> Worker:
        return self.start("Convdrop", **KEEP_MEMORY)

    @cached_property
    def torch(self) -> Worker:
        return self.start("Torch", **KEEP_MEMORY)

    @cached_property
    def machine(self) -> Worker:
        return self.start("Machine", CONVDROP_ISA=self.ours.ask("isa"), **KEEP_MEMORY)

    def chosen(self, layers: dict[str, Layer]) -> list[Layer]:
        return [layer for name, layer in layers.items() if re.search(self.pattern, name)]

    def ratio(
        self, ours: Worker, peer: Worker, *workload: object, tolerance: float | None = None
    ) -> tuple[float, float]:
        """The peer's time over ours, and our time."""
        times, results = race([(ours, workload), (peer, workload)], self.rounds)
        check(str(workload), *results, tolerance)
        return times[1] / times[0], times[0]

    def measure_cell(self, layer: Layer, which: str, layout: str) -> tuple[Cell, str]:
        workload = ("convolution", layer, which, layout, "float32")
        limits = [(self.machine, ("multiply_add", 500_000)), (self.machine, ("copy", layer.elements // 2))]
        (ours, peer, fma, copy), results = race([(self.ours, workload), (self.torch, workload), *limits], self.rounds)
        check(f"{layer.name} {which} {layout}", *results[:2])
        of_peak, of_copy = layer.flops / ours / (float(results[2]) / fma), copy / ours
        share = f"{of_peak:.0%} F" if of_peak >= of_copy else f"{of_copy:.0%} C"
        return Cell(
            layer.name, which, layout, peer / ours
        ), f"**{peer / ours:.2f}x** {layer.flops / ours / 1e9:.0f}, {share}"

    def table_of_layers(self, title: str, layers: list[Layer]) -> list[Cell]:
        heading(title, ["Layer", *(f"{which}, {layout}" for layout in LAYOUTS for which in PASSES)])
        cells = []
        for layer in layers:
            measured = [self.measure_cell(layer, which, layout) for layout in LAYOUTS for which in PASSES]
            cells += [cell for cell, _ in measured]
            row([layer.name, *(text for _, text in measured)])
        print("\nCells: times PyTorch's speed; GFLOP/s; the share of the FMA peak (F) or of a copy's bandwidth (C).\n")
        for layout in LAYOUTS:
            summarise(layout, [cell for cell in cells if cell.layout == layout])
        return cells

    def table_of_ratios(
        self,
        title: str,
        layers: list[Layer],
        ours: Worker,
        peer: Worker,
        dtype: str = "float32",
        passes: tuple[str, ...] = PASSES,
        layout: str = "default",
    ) -> list[Cell]:
        heading(title, ["Layer", *passes])
        cells = []
        for layer in layers:
            ratios = [self.ratio(ours, peer, "convolution", layer, which, layout, dtype)[0] for which in passes]
            cells += [Cell(layer.name, which, layout, ratio) for which, ratio in zip(passes, ratios, strict=True)]
            row([layer.name, *(f"{ratio:.2f}x" for ratio in ratios)])
        print()
        summarise(layout, cells)
        return cells

    def layers(self) -> None:
        self.cells = self.table_of_layers("Against PyTorch", self.chosen(LAYERS))

    def unseen(self) -> None:
        self.table_of_layers("Layers that were not tuned on", self.chosen(load_layers("unseen_layers")))

    def onnx(self) -> None:
        peer = self.start("OnnxRuntime", **KEEP_MEMORY)
        title = f"Against ONNX Runtime {peer.ask('version')}"
        self.table_of_ratios(title, self.chosen(LAYERS), self.ours, peer, passes=("forward",))

    def avx2(self) -> None:
        if self.ours.ask("isa") not in ("avx2", "avx512"):
            print("\nThis processor has no AVX2.")
            return
        workers = [self.start(name, **KEEP_MEMORY, **LIMIT_TO_AVX2) for name in ("Convdrop", "Torch")]
        self.table_of_ratios("Against PyTorch, both limited to AVX2", self.chosen(LAYERS), *workers)

    def float64(self) -> None:
        cells = self.table_of_ratios(
            "Against PyTorch in float64", self.chosen(LAYERS), self.ours, self.torch, "float64"
        )
        summarise("one layer of each of six kinds", [cell for cell in cells if cell.layer in KINDS])

    def malloc(self) -> None:
        title = "convdrop with malloc's defaults, against itself with the settings"
        self.table_of_ratios(title, self.chosen(LAYERS), self.start("Convdrop"), self.ours)

    def scaling(self) -> None:
        layers = self.chosen({name: layer for name, layer in LAYERS.items() if name.startswith("resnet-3x3")})
        self.table_of_ratios(
            f"{self.threads} threads against 1", layers, self.ours, self.start("Convdrop", 1, **KEEP_MEMORY)
        )

    def start_other(self, library: str) -> Worker:
        """A worker that imports convdrop from the other checkout."""
        return self.start(library, PYTHONPATH=str(self.other), **KEEP_MEMORY)

    def against(self) -> None:
        other = self.start_other("Convdrop")
        if other.ask("checkout") != self.other:
            sys.exit(f"bench: {self.other} holds no convdrop. Pass the root of a checkout that is built in place.")
        for layout in LAYOUTS:
            title = f"Times the speed of {self.other}, {layout} layout"
            self.table_of_ratios(title, self.chosen(LAYERS), self.ours, other, layout=layout)
        heading(f"Whole networks against {self.other}", ["Workload", "ms", "Times its speed"])
        native, bridged = (self.ours, other), (self.start("Torch", **KEEP_MEMORY), self.start_other("Torch"))
        for name, workers, *workload in [
            ("Small CNN training step", native, "small_cnn"),
            *((name, native, "network", name) for name in NETWORKS),
            ("Small CNN training step, converted", bridged, "converted_small_cnn"),
            *((f"{task}, batch {batch}, converted", bridged, "model", task, batch, True) for task, batch in CONVERTED),
        ]:
            ratio, ours = self.ratio(*workers, *workload)
            row([name, f"{ours * 1e3:.1f}", f"{ratio:.2f}x"])

    def shared(self) -> None:
        columns = [
            "Workload",
            "1 thread alone, ms",
            f"{self.threads} threads alone",
            "Beside a busy process",
            "Two copies",
        ]
        heading(f"A training step on {self.threads} shared CPUs: its mean time, as a multiple of the first", columns)
        for name, (library, *workload) in SHARED.items():
            if not re.search(self.pattern, name):
                continue
            with only_cpus(self.threads), ExitStack() as stack:
                counts = (1, self.threads, self.threads)
                workers = [stack.enter_context(Worker(library, count, **KEEP_MEMORY)) for count in counts]
                single, first, second = workers
                for result in (results := [worker.ask("prepare", 0, *workload) for worker in workers]):
                    check(name, result, results[0])
                turns = [
                    (together(single), together(first), beside_a_busy_process(first), together(first, second))
                    for _ in range(self.rounds)
                ]
            alone, *others = map(median, zip(*turns, strict=True))
            row([name, f"{alone * 1e3:.1f}", *(f"{time / alone:.2f}x" for time in others)])

    def penalty(self) -> None:
        heading("A gradient-penalty step", ["Layer", "ms", "Against PyTorch"])
        for name in ("resnet-3x3-56", "mobilenet-depthwise"):
            # An output within rounding of 0 may pass one library's ReLU and not the other's.
            ratio, ours = self.ratio(self.ours, self.torch, "penalty_step", LAYERS[name], tolerance=1e-3)
            row([name, f"{ours * 1e3:.1f}", f"{ratio:.2f}x"])

    def networks(self) -> None:
        heading("Whole networks", ["Workload", "convdrop, ms", "PyTorch, ms", "Against PyTorch"])
        cells = []
        for name in NETWORKS:
            ratio, ours = self.ratio(self.ours, self.torch, "network", name, tolerance=2e-3)
            cells.append(Cell(name, "whole", "default", ratio))
            row([name, f"{ours * 1e3:.1f}", f"{ours * ratio * 1e3:.1f}", f"{ratio:.2f}x"])
        print()
        summarise("default", cells)

    def converted(self) -> None:
        heading("PyTorch models after convert", ["Workload", "Converted, ms", "As it is, ms", "Against PyTorch"])
        workers = {True: self.start("Torch", **KEEP_MEMORY), False: self.torch}
        for task, batch in CONVERTED:
            entries = [(worker, ("model", task, batch, convert)) for convert, worker in workers.items()]
            (ours, peer), results = race(entries, self.rounds)
            check(task, *results)
            row([f"{task}, batch {batch}", f"{ours * 1e3:.1f}", f"{peer * 1e3:.1f}", f"{peer / ours:.2f}x"])

    def memory(self) -> None:
        columns = ["convdrop, 100 steps", "1,000 steps", "PyTorch, 100 steps"]
        heading(
            "Peak resident MB beyond the imports, in a fresh process with malloc's defaults", ["Workload", *columns]
        )
        for name in NETWORKS:
            with Worker("Convdrop", self.threads) as ours, Worker("Torch", self.threads) as peer:
                peaks = [*ours.ask("memory_use", name, 1000), peer.ask("memory_use", name, 100)[-1]]
            row([name, *(f"{peak:.1f}" for peak in peaks)])

    def small(self) -> None:
        heading("conv2d of (1, 4, 16, 16) with (8, 4, 3, 3)", ["convdrop, µs", "PyTorch, µs", "Of PyTorch's time"])
        layer = Layer("small", [1, 4, 16, 16], [8, 4, 3, 3], 1, 0, 1, 1, False)
        ratio, ours = self.ratio(self.ours, self.torch, "convolution", layer, "forward", "default", "float32")
        row([f"{ours * 1e6:.1f}", f"{ours * ratio * 1e6:.1f}", f"{1 / ratio:.2f}x"])

    def dropout(self) -> None:
        heading(
            "Dropout", ["Elements", "Layout", "ns an element", "Of a copy's time", "PyTorch, ns", "Against PyTorch"]
        )
        for layout in LAYOUTS:
            for batch in (1, 4, 16, 64, 256):
                shape, p = [batch, 64, 32, 32], 0.3
                count, workload = math.prod(shape), ("dropout", shape, layout, p)
                entries = [(self.ours, workload), (self.torch, workload), (self.machine, ("copy", count))]
                (ours, peer, copy), (found, _, _) = race(entries, self.rounds)
                check("dropout", found, np.where(found == 0, 0, operand(shape, layout, "float32", 0) / (1 - p)))
                check("the share dropped", np.mean(found == 0), np.float64(p), 0.03)
                times = [f"{ours / count * 1e9:.2f}", f"{ours / copy:.2f}x", f"{peer / count * 1e9:.1f}"]
                row([f"{count:,}", layout, *times, f"{peer / ours:.1f}x"])

    def growth(self) -> None:
        heading("Ten times the work: time as a multiple; workspace in MB", ["Layer", "Grown", *PASSES])
        for name in ("resnet-3x3-56", "resnet-1x1-reduce", "mobilenet-depthwise"):
            layer = LAYERS[name]
            for label, factors in (("batch", (10, 1, 1, 1)), ("area", (1, 1, 2, 5))):
                pair = layer, replace(layer, input=[n * factor for n, factor in zip(layer.input, factors, strict=True)])
                cells = []
                for which in PASSES:
                    entries = [(self.ours, ("convolution", each, which, "default", "float32")) for each in pair]
                    (before, after), _ = race(entries, self.rounds)
                    sizes = [f"{self.ours.ask('workspace', each, which) / 1e6:.1f}" for each in pair]
                    cells.append(f"{after / before:.1f}x; {' to '.join(sizes)}")
                row([name, label, *cells])

"""The suites of frozen networks: their speed, their first call and their memory."""

import re
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import geometric_mean

import engines
from report import check, heading, row
from workers import KEEP_MEMORY, Worker, race

TUNED = ["ResNet-50", "MobileNetV2", "ConvNeXt-T", "HiFi-GAN", "VAE decoder", "3-D U-Net"]
UNTUNED = ["ViT-S", "RegNetY-600MF", "Wav2Vec2"]
# The flag's name for each peer, its class in engines.py, and its title.
PEERS = {
    "onnxruntime": ("OnnxRuntimeSession", "ONNX Runtime"),
    "openvino": ("OpenVino", "OpenVINO"),
    "inductor": ("Inductor", "torch.compile"),
    "eager": ("Eager", "Eager PyTorch"),
}
ENGINES = ("onnxruntime", "openvino")
OURS = "convdrop"
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "TORCHINDUCTOR_FREEZING": "1",
    "TORCHINDUCTOR_CACHE_DIR": str(engines.CACHE / "inductor"),
    # A pool of compilers would stay behind, and would not be stopped with its worker.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
# Deep networks with random weights magnify each library's rounding.
TOLERANCE = 1e-3


@dataclass
class Inference:
    threads: int
    rounds: int
    pattern: str
    peers: list[str]
    # For each network, the seconds that each took.
    times: dict[str, dict[str, float]] = field(default_factory=dict)

    def start(self, name: str, **environment: str) -> Worker:
        return Worker("Frozen" if name == OURS else PEERS[name][0], self.threads, **{**ENVIRONMENT, **environment})

    def export(self, wanted: list[tuple[str, int | None]]) -> None:
        if missing := [each for each in wanted if not engines.exported(*each).with_suffix(".npy").exists()]:
            with self.start("eager") as worker:
                for each in missing:
                    worker.ask("export", *each)

    def models(self) -> None:
        names = [name for name in TUNED + UNTUNED if re.search(self.pattern, name)]
        rivals = [peer for peer in self.peers if peer in ENGINES]
        self.export([(name, None) for name in names if rivals])
        against = {"the faster engine": rivals} if rivals else {}
        against |= {PEERS[peer][1]: [peer] for peer in self.peers if peer not in ENGINES}
        with ExitStack() as stack:
            workers = {name: stack.enter_context(self.start(name, **KEEP_MEMORY)) for name in (OURS, *self.peers)}
            titles = [OURS, *[PEERS[peer][1] for peer in self.peers]]
            versions = [f"{title} {each.ask('version')}" for title, each in zip(titles, workers.values(), strict=True)]
            heading("Whole networks, ms", ["Network", *titles, *[f"Against {each}" for each in against]])
            for name in names:
                times, results = race([(worker, ("model", name)) for worker in workers.values()], self.rounds)
                for peer, result in zip(self.peers, results[1:], strict=True):
                    check(f"{name} on {peer}", results[0], result, TOLERANCE)
                self.times[name] = dict(zip(workers, times, strict=True))
                ratios = [f"{self.ratio(name, peers):.2f}x" for peers in against.values()]
                row([name + " (untuned)" * (name in UNTUNED), *[f"{each * 1e3:.1f}" for each in times], *ratios])
        print()
        for label, group in (("Tuned", TUNED), ("Untuned", UNTUNED)):
            for title, peers in against.items():
                if ratios := {name: self.ratio(name, peers) for name in names if name in group}:
                    worst, mean = min(ratios, key=ratios.__getitem__), geometric_mean(ratios.values())
                    lowest = f"{ratios[worst]:.2f}x ({worst})"
                    print(f"- {label}, against {title}: geometric mean {mean:.2f}x of {len(ratios)}; lowest {lowest}")
        print(f"- {'; '.join(versions)}")

    def ratio(self, name: str, peers: list[str]) -> float:
        return min(self.times[name][peer] for peer in peers) / self.times[name][OURS]

    def first_call(self) -> None:
        heading("ResNet-50's first call, in a fresh process", ["Call", "Seconds", "Against"])
        with self.start(OURS) as ours:
            first, result, at_new_shapes = ours.ask("first_calls", "ResNet-50")
        share = ""
        if "inductor" in self.peers:
            with tempfile.TemporaryDirectory() as empty, self.start("inductor", TORCHINDUCTOR_CACHE_DIR=empty) as peer:
                compiling, expected = peer.ask("first_call", "ResNet-50")
            check("ResNet-50 on inductor", result, expected, TOLERANCE)
            row(["torch.compile, with an empty cache", f"{compiling:.2f}", ""])
            share = f"{first / compiling:.3f} of torch.compile's"
        row(["convdrop, with freeze itself", f"{first:.2f}", share])
        for shape, (again, steady) in at_new_shapes.items():
            row(
                [f"convdrop, then at {'x'.join(map(str, shape))}", f"{again:.2f}", f"{again / steady:.1f} steady calls"]
            )

    def model_memory(self) -> None:
        columns = ["Engine", "Batch", "Peak, from loading on", "Peak of 10 later calls", "Peak of 1,000 calls"]
        heading(
            "ResNet-50: resident MB beyond the imports and one copy of the weights, with malloc's defaults", columns
        )
        self.export([("ResNet-50", batch) for batch in (None, 10) if "onnxruntime" in self.peers])
        with self.start("eager") as worker:
            weights = worker.ask("weights_mb", "ResNet-50")
        for batch, calls in ((None, [10, 1000]), (10, [10])):
            for name in (OURS, *[peer for peer in self.peers if peer == "onnxruntime"]):
                with self.start(name) as worker:
                    peaks = [f"{peak - weights:.0f}" for peak in worker.ask("memory_use", "ResNet-50", batch, calls)]
                row([PEERS.get(name, [name])[-1], str(batch or 1), *peaks, *[""] * (3 - len(peaks))])
        with self.start(OURS) as worker:
            peaks = [f"{peak - weights:.0f}" for peak in worker.ask("memory_over_shapes", "ResNet-50", 200)]
        print(f"\n- convdrop's peak over each 50 of 200 shapes: {', '.join(peaks)}")

    def draw_chart(self, path: str) -> None:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        names, height = list(self.times), 0.8 / len(self.peers)
        figure = Figure(figsize=(9, 1.3 + (0.15 + 0.14 * len(self.peers)) * len(names)), layout="constrained")
        axes = figure.subplots()
        for at, peer in enumerate(self.peers):
            ratios = [self.ratio(name, [peer]) for name in names]
            places = [index - 0.4 + (at + 0.5) * height for index in range(len(names))]
            bars = axes.barh(places, [ratio - 1 for ratio in ratios], height, left=1, label=PEERS[peer][1])
            axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.use_sticky_edges = False
        axes.set(xscale="log", xlabel="convdrop's speed, as a multiple of each peer's", ylim=(len(names) - 0.5, -0.5))
        limits = axes.margins(x=0.1) or axes.get_xlim()
        ticks = [tick for tick in (0.25, 0.5, 0.7, 1, 1.5, 2, 3, 4, 6, 8) if limits[0] <= tick <= limits[1]]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_yticks(range(len(names)), [name + " (untuned)" * (name in UNTUNED) for name in names])
        axes.minorticks_off()
        axes.grid(axis="x", alpha=0.25)
        figure.legend(loc="outside lower center", ncols=len(self.peers), frameon=False)
        # An SVG keeps its text as text, and is the same file for the same times.
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
            figure.savefig(path, dpi=100, metadata={"Date": None} if path.endswith(".svg") else None)

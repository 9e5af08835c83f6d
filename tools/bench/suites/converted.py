"""PyTorch's networks outside `freeze`: converted, compiled for training, and their small calls."""

import sys

from report import check, heading, row, summarise
from run import Run
from suites.frozen import TOLERANCE, TUNED, UNTUNED, by_group, label
from workers import race

CONVERTED, COMPILED, PLAIN = ENGINES = "training.Converted", "training.Compiled", "training.Plain"
SMALL_CALLS = 500
MEMORY_NETWORKS = TUNED[:3]
CLASSIFIERS = [
    ("ResNet-18 inference", 1),
    ("ResNet-18 inference", 4),
    ("MobileNetV1 training step", 8),
    ("MobileNetV2 training step", 8),
]


def inference(run: Run) -> None:
    heading("Inference after convert, in ms", ["Network", "Converted", "PyTorch", "Against PyTorch"])
    workers, ratios = (run.start(CONVERTED), run.start(PLAIN)), {}
    for name in run.networks(TUNED + UNTUNED):
        ours, peer = run.times(*workers, "model", name, tolerance=TOLERANCE)
        ratios[name] = peer / ours
        row([label(name), f"{ours * 1e3:.1f}", f"{peer * 1e3:.1f}", f"{peer / ours:.2f}x"])
    summarise(by_group(ratios))


def training(run: Run) -> None:
    ratios: dict[str, dict[str, float]] = {"Converted": {}, "Compiled": {}}
    columns = [*ratios, "PyTorch", *(f"{each} against PyTorch" for each in ratios)]
    heading("Forward and backward, in ms", ["Network", *columns])
    converted, compiled, plain = workers = [run.start(each) for each in ENGINES]
    for name in run.networks(TUNED):
        check(name, *[worker.ask("without_dropout", name) for worker in (converted, plain)], TOLERANCE)
        (*ours, peer), _ = race([(worker, ("training", name)) for worker in workers], run.rounds)
        if converted.ask("digest") != compiled.ask("digest"):
            sys.exit(f"bench: the compiled {name} does not have the converted one's gradients")
        for found, time in zip(ratios.values(), ours, strict=True):
            found[name] = peer / time
        row([name, *(f"{time * 1e3:.0f}" for time in (*ours, peer)), *(f"{peer / time:.2f}x" for time in ours)])
    summarise(ratios)


def training_memory(run: Run) -> None:
    title = "Peak resident MB of three training steps beyond the weights, in a fresh process with malloc's defaults"
    heading(title, ["Network", "Batch", "Converted", "Compiled", "PyTorch"])
    for name in run.networks(MEMORY_NETWORKS):
        for batch in (4, 40):
            peaks = []
            for engine in ENGINES:
                with run.fresh(engine) as worker:
                    peaks.append(f"{worker.ask('step_memory', name, batch):.0f}")
            row([name, str(batch), *peaks])


def calls(run: Run) -> None:
    heading("One call on 1x96x14x14, in µs", ["Call", "Routed", "PyTorch, under a mode that passes it on", "More"])
    workers = run.start(CONVERTED), run.start(PLAIN)
    for needs_gradient in (False, True):
        for name in ("ReLU6", "batch norm"):
            times = run.times(*workers, "small_call", name, needs_gradient, SMALL_CALLS)
            ours, peer = (each / SMALL_CALLS * 1e6 for each in times)
            row([name + ", recorded" * needs_gradient, f"{ours:.1f}", f"{peer:.1f}", f"{ours - peer:+.1f}"])


def converted(run: Run) -> None:
    heading("Smaller classifiers after convert, in ms", ["Workload", "Converted", "PyTorch", "Against PyTorch"])
    workers = {True: run.start("layers.Torch"), False: run.torch}
    for task, batch in CLASSIFIERS:
        entries = [(worker, ("model", task, batch, convert)) for convert, worker in workers.items()]
        (ours, peer), results = race(entries, run.rounds)
        check(task, *results)
        row([f"{task}, batch {batch}", f"{ours * 1e3:.1f}", f"{peer * 1e3:.1f}", f"{peer / ours:.2f}x"])

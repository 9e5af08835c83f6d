"""Whole programs under `enable`, and single operations under it."""

from contextlib import ExitStack
from itertools import groupby

from report import check, heading, row, summarise
from run import Run
from workers import KEEP_MEMORY, race

ENGINE = "programs.Programs"
NAMES = ["hyperprior", "segmentation", "diffusion", "speech", "vocoder", "whisper", "recogniser"]
LARGE, SLOW = 100_000, 0.7


def programs(run: Run) -> None:
    columns = ["Program", "PyTorch, s", "Of that time, with `enable`", "With `strict`"]
    heading("Whole programs, from the seed on. Less is faster.", columns)
    for name in run.networks(NAMES):
        with ExitStack() as stack:
            _, lenient, strict = workers = [stack.enter_context(run.fresh(ENGINE, **KEEP_MEMORY)) for _ in range(3)]
            lenient.ask("route", False)
            strict.ask("route", True)
            # The small one brings in the libraries.
            for worker in workers:
                worker.ask("seconds_of", name, False)
            turns = [[worker.ask("seconds_of", name, True) for worker in workers] for _ in range(min(run.rounds, 3))]
        plain, *routed = map(min, zip(*turns, strict=True))
        row([name, f"{plain:.2f}", *(f"{each / plain:.2f}x" for each in routed)])


def program_operations(run: Run) -> None:
    heading("Their operations, with any gradients, in ms", ["Operation", "convdrop", "PyTorch", "Against PyTorch"])
    routed, plain = run.start(ENGINE), run.start(ENGINE)
    routed.ask("route", False)
    for name in run.networks(routed.ask("operation_names")):
        ours, peer = run.times(routed, plain, "operation", name, tolerance=2e-2)
        row([name, f"{ours * 1e3:.3f}", f"{peer * 1e3:.3f}", f"{peer / ours:.2f}x"])


def operations(run: Run) -> None:
    passes = {False: "forward", True: "forward and backward"}
    columns = [column for which in passes.values() for column in (f"{which.capitalize()}, µs", "Against PyTorch")]
    heading("Each operation at its three sizes", ["Operation", *columns])
    routed, plain = run.start(ENGINE), run.start(ENGINE)
    everything, large = {}, {}
    chosen = [case for case in plain.ask("described") if run.networks(case[:1])]
    for name, cases in groupby(chosen, lambda case: case[1]):
        figures: dict[bool, list[list[float]]] = {each: [] for each in passes}
        for title, _, size, has_gradients in cases:
            for with_gradients in (False, True)[: 1 + has_gradients]:
                entries = [(each, ("case", title, with_gradients, each is routed)) for each in (routed, plain)]
                (ours, peer), results = race(entries, run.rounds)
                check(cell := f"{title}, {passes[with_gradients]}", *results)
                figures[with_gradients].append([ours * 1e6, peer / ours])
                everything[cell] = peer / ours
                if size >= LARGE:
                    large[cell] = peer / ours
        cells = [
            ", ".join(form.format(*each) for each in found)
            for found in figures.values()
            for form in ("{0:.0f}", "{1:.2f}x")
        ]
        row([name, *cells])
    summarise({"All": everything, f"From {LARGE:,} elements up": large})
    print(f"- Of those, under {SLOW}x: {sum(ratio < SLOW for ratio in large.values())}")

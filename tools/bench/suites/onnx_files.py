"""ONNX files: their speed, and the time and memory that loading takes."""

import runpy
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engines.exports import exported
from engines.onnx_files import Feed
from report import check, heading, row, summarise
from run import Run
from suites import frozen
from suites.frozen import FILE_PEERS, OURS, TITLES, TUNED, UNTUNED
from workers import Worker, race

ENGINES = {**frozen.ENGINES, OURS: "onnx_files.Convdrop"}
VOICE = "Piper voice"
EXPORTERS = {"dynamo": True, "TorchScript": False}
# The sentences are its first 40 to 156 phonemes, in a fixed disorder.
PHONEMES = (
    "ɐ nˈɛtwɜːk ðat ɪz tɹˈeɪnd ˌɒn wˈɒn məʃˈiːn and sˈɜːvd ˌɒn ɐnˈʌðə ʃˌʊd ɡˈɪv ðə sˈeɪm ˈansəɹ ˌɒn bˈəʊθ, "  # noqa: RUF001
    "dˌaʊn tə ðə lˈast bˈɪt, haʊˈɛvə mˈɛni θɹˈɛdz ɪt ɪz ɡˈɪvən"  # noqa: RUF001
)
LENGTHS = [40 + 4 * (at * 7 % 30) for at in range(30)]


class File(NamedTuple):
    name: str
    exporter: str
    path: Path
    feeds: list[Feed]


def voice() -> File:
    """Without noise, so that every engine makes the same sound."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/speak.py"))
    path = example["download"]()
    feeds = [example["feed_for"](example["config_of"](path), PHONEMES[:length], 0) for length in LENGTHS]
    return File(VOICE, "TorchScript", path, feeds)


def chosen_files(run: Run) -> list[File]:
    names, files = run.networks(TUNED + UNTUNED), []
    frozen.export(run, [(name, None, dynamo) for name in names for dynamo in EXPORTERS.values()])
    for name in names:
        for exporter, dynamo in EXPORTERS.items():
            path = exported(name, None, dynamo)
            files.append(File(name, exporter, path, [{"x": np.load(path.with_suffix(".npy"))}]))
    return [*files, voice()] if run.networks([VOICE]) else files


def speak(workers: list[Worker], file: File) -> list[float]:
    """The mean time of sentences that are each spoken once, after two others."""
    for worker in workers:
        worker.ask("keep_open", file.path)
    turns = []
    for feed in file.feeds:
        times, results = zip(*[worker.ask("run_once", feed) for worker in workers], strict=True)
        for peer, result in zip(FILE_PEERS, results[1:], strict=True):
            check(f"{VOICE} on {peer}", results[0], result, 1e-2)
        turns.append(times)
    return list(np.mean(turns[2:], 0))


def onnx_files(run: Run) -> None:
    files, engines = chosen_files(run), (OURS, *FILE_PEERS)
    columns = [*(TITLES[each] for each in engines), "Against the faster engine", "Error against ONNX Runtime"]
    heading("Inference from an ONNX file, in ms", ["Network", "Exporter", *columns])
    workers = [run.start(ENGINES[each]) for each in engines]
    tuned, untuned = {}, {}
    for file in files:
        if file.name == VOICE:
            times, error = speak(workers, file), ""
        else:
            times, results = race([(worker, ("file", file.path, file.feeds[0])) for worker in workers], run.rounds)
            check(f"{file.name} on ONNX Runtime", *results[:2], 1e-4)
            check(f"{file.name} on OpenVINO", *results[::2], 1e-3)
            error = f"{np.linalg.norm(results[0] - results[1]) / np.linalg.norm(results[1]):.0e}"
        ratio = min(times[1:]) / times[0]
        (untuned if file.name in UNTUNED else tuned)[f"{file.name}, {file.exporter}"] = ratio
        row([frozen.label(file.name), file.exporter, *(f"{each * 1e3:.1f}" for each in times), f"{ratio:.2f}x", error])
    summarise({"The first six and the voice": tuned, "Untuned": untuned})


def onnx_loading(run: Run) -> None:
    files, columns = chosen_files(run), ["Loading, ms", "With the first run, ms", "Peak MB beyond the imports"]
    heading("In a fresh process: convdrop, ONNX Runtime, and their ratio", ["Network", "Exporter", *columns])
    for file in files:
        figures = []
        for engine in (OURS, "onnxruntime"):
            turns = []
            for _ in range(min(run.rounds, 3)):
                with run.fresh(ENGINES[engine]) as worker:
                    turns.append(worker.ask("loading", file.path, (file.feeds * 5)[:5]))
            figures.append(np.min(turns, 0) * (1e3, 1e3, 1))
        row([file.name, file.exporter, *(f"{a:.0f}, {b:.0f}: {a / b:.2f}x" for a, b in zip(*figures, strict=True))])

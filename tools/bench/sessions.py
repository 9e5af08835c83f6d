"""The suites of ONNX files: their speed, and the time and memory that loading takes."""

import re
import runpy
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import engines
import numpy as np
from inference import ENGINES, ENVIRONMENT, OURS, PEERS, TUNED, UNTUNED
from report import check, heading, row
from workers import KEEP_MEMORY, Worker, race

VOICE = "Piper voice"
EXPORTERS = {"dynamo": True, "TorchScript": False}
# The sentences are its first 40 to 156 phonemes, in a fixed disorder.
PHONEMES = (
    "ɐ nˈɛtwɜːk ðat ɪz tɹˈeɪnd ˌɒn wˈɒn məʃˈiːn and sˈɜːvd ˌɒn ɐnˈʌðə ʃˌʊd ɡˈɪv ðə sˈeɪm ˈansəɹ ˌɒn bˈəʊθ, "  # noqa: RUF001
    "dˌaʊn tə ðə lˈast bˈɪt, haʊˈɛvə mˈɛni θɹˈɛdz ɪt ɪz ɡˈɪvən"  # noqa: RUF001
)
LENGTHS = [40 + 4 * (at * 7 % 30) for at in range(30)]


def voice() -> tuple[Path, list[dict[str, np.ndarray]]]:
    """Without noise, so that every engine makes the same sound."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/speak.py"))
    path = example["download"]()
    return path, [example["feed_for"](example["config_of"](path), PHONEMES[:length], 0) for length in LENGTHS]


@dataclass
class Sessions:
    threads: int
    rounds: int
    pattern: str

    def start(self, name: str, **environment: str) -> Worker:
        return Worker("Session" if name == OURS else PEERS[name][0], self.threads, **{**ENVIRONMENT, **environment})

    def files(self) -> Iterator[tuple[str, str, Path, list[dict[str, Any]]]]:
        wanted = [(name, each) for name in TUNED + UNTUNED if re.search(self.pattern, name) for each in EXPORTERS]
        paths = {(name, exporter): engines.exported(name, None, EXPORTERS[exporter]) for name, exporter in wanted}
        if missing := [key for key, path in paths.items() if not path.with_suffix(".npy").exists()]:
            with self.start("eager") as worker:
                for name, exporter in missing:
                    worker.ask("export", name, None, EXPORTERS[exporter])
        for key, path in paths.items():
            yield *key, path, [{"x": np.load(path.with_suffix(".npy"))}]
        if re.search(self.pattern, VOICE):
            yield VOICE, "TorchScript", *voice()

    def _speak(self, workers: list[Worker], path: Path, feeds: list[dict[str, Any]]) -> list[float]:
        """The mean time of sentences that are each spoken once, after two others."""
        for worker in workers:
            worker.ask("keep_open", path)
        turns = []
        for feed in feeds:
            times, results = zip(*[worker.ask("run_once", feed) for worker in workers], strict=True)
            for peer, result in zip(ENGINES, results[1:], strict=True):
                check(f"{VOICE} on {peer}", results[0], result, 1e-2)
            turns.append(times)
        return list(np.mean(turns[2:], 0))

    def onnx_files(self) -> None:
        files, ratios = list(self.files()), {}
        titles = [OURS, *[PEERS[peer][1] for peer in ENGINES]]
        heading("ONNX files, ms", ["Network", "Exporter", *titles, "Against the faster engine", "Error"])
        with ExitStack() as stack:
            workers = [stack.enter_context(self.start(name, **KEEP_MEMORY)) for name in (OURS, *ENGINES)]
            for name, exporter, path, feeds in files:
                error = ""
                if name == VOICE:
                    times = self._speak(workers, path, feeds)
                else:
                    times, results = race([(worker, ("file", path, feeds[0])) for worker in workers], self.rounds)
                    check(f"{name} on ONNX Runtime", *results[:2], 1e-4)
                    check(f"{name} on OpenVINO", *results[::2], 1e-3)
                    error = f"{np.linalg.norm(results[0] - results[1]) / np.linalg.norm(results[1]):.0e}"
                ratios[name, exporter] = ratio = min(times[1:]) / times[0]
                row([name, exporter, *[f"{each * 1e3:.1f}" for each in times], f"{ratio:.2f}x", error])
        print("\nThe error is norm-wise, against ONNX Runtime.\n")
        for label, group in (("The six and the voice", [*TUNED, VOICE]), ("Untuned", UNTUNED)):
            if found := {key: ratio for key, ratio in ratios.items() if key[0] in group}:
                worst, mean = min(found, key=found.__getitem__), geometric_mean(found.values())
                print(f"- {label}: geometric mean {mean:.2f}x; lowest {found[worst]:.2f}x ({', '.join(worst)})")

    def onnx_loading(self) -> None:
        files = list(self.files())
        measures = ["Loading, s", "With the first run, s", "Peak MB beyond the imports"]
        heading(
            "ONNX files in a fresh process: convdrop, ONNX Runtime, and their ratio", ["Network", "Exporter", *measures]
        )
        for name, exporter, path, feeds in files:
            columns = []
            for engine in (OURS, "onnxruntime"):
                turns = []
                for _ in range(min(self.rounds, 3)):
                    with self.start(engine) as worker:
                        turns.append(worker.ask("loading", path, (feeds * 5)[:5]))
                columns.append(np.min(turns, 0))
            row([name, exporter, *[f"{a:.3g}, {b:.3g}: {a / b:.2f}x" for a, b in zip(*columns, strict=True)]])

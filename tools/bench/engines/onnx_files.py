"""The engines that run an ONNX file."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from engines.exports import exported
from engines.measures import Call, peak_mb, seconds, settled_mb
from engines.models import Engine

Feed = dict[str, np.ndarray]


class FileEngine(Engine):
    def open(self, path: Path) -> Callable[[Feed], np.ndarray]:
        raise NotImplementedError

    def file(self, path: Path, feed: Feed) -> Call:
        return partial(self.open(path), feed)

    def model(self, name: str, batch: int | None = None) -> Call:
        path = exported(name, batch)
        return self.file(path, {"x": np.load(path.with_suffix(".npy"))})

    def keep_open(self, path: Path) -> None:
        self.kept = self.open(path)

    def run_once(self, feed: Feed) -> tuple[float, np.ndarray]:
        results = []
        return seconds(lambda: results.append(self.kept(feed))), results[0]

    def loading(self, path: Path, feeds: list[Feed]) -> list[float]:
        """The seconds to load, those to load and run once, and the peak MB up to the end of all the runs."""
        start, times = settled_mb(), []

        def serve() -> None:
            times.append(seconds(partial(self.keep_open, path)))
            times.extend(self.run_once(feed)[0] for feed in feeds)

        peak = peak_mb(serve)
        return [times[0], times[0] + times[1], peak - start]


class OnnxRuntime(FileEngine):
    package = "onnxruntime"

    def __init__(self, threads: int) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        self.library, self.options = onnxruntime, onnxruntime.SessionOptions()
        self.options.intra_op_num_threads = threads

    def open(self, path: Path) -> Callable[[Feed], np.ndarray]:
        session = self.library.InferenceSession(path, self.options, ["CPUExecutionProvider"])
        return lambda feed: session.run(None, feed)[0]


class Convdrop(OnnxRuntime):
    def __init__(self, threads: int) -> None:
        import convdrop.onnx

        self.library, self.options = convdrop.onnx, convdrop.onnx.SessionOptions(intra_op_num_threads=threads)


class OpenVino(FileEngine):
    package = "openvino"

    def __init__(self, threads: int) -> None:
        # Importing it would otherwise send usage statistics.
        sys.modules["openvino_telemetry"] = None
        import openvino

        self.core = openvino.Core()
        self.config = {
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            # Where the threads asked for share a core, it would start fewer.
            "ENABLE_HYPER_THREADING": threads * 2 > len(os.sched_getaffinity(0)),
        }

    def open(self, path: Path) -> Callable[[Feed], np.ndarray]:
        request = self.core.compile_model(path, "CPU", self.config).create_infer_request()
        return lambda feed: request.infer(feed, share_inputs=True)[0]

"""One long-lived process for each library. All but the one being timed are stopped, so no idle thread spins."""

import os
import pickle
import signal
import subprocess
import sys
import time
from pkgutil import resolve_name
from typing import Any

import numpy as np

from engines.measures import Call, seconds

# Without these, the page faults of fresh outputs move PyTorch's times by a factor of two or more.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
LIMIT_TO_AVX2 = {
    "CONVDROP_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


class Worker:
    """The process of one engine, which is named as a module of `engines` and a class in it."""

    def __init__(self, engine: str, threads: int, **environment: str) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in KEEP_MEMORY}
        self.process = subprocess.Popen(
            [sys.executable, __file__, engine, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**inherited, "OPENBLAS_NUM_THREADS": "1", **environment},
        )
        self.ask("ready")

    def ask(self, *request: Any) -> Any:
        self.send(*request)
        return self.receive()

    def send(self, *request: Any) -> None:
        assert self.process.stdin
        self.process.send_signal(signal.SIGCONT)
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()

    def receive(self) -> Any:
        assert self.process.stdout
        try:
            answer = pickle.load(self.process.stdout)
        except EOFError:
            sys.exit(f'bench: {self.process.args} stopped. If a module is missing, run: pip install ".[bench]"')
        self.process.send_signal(signal.SIGSTOP)
        return answer

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.communicate()


def race(entries: list[tuple[Worker, tuple[Any, ...]]], rounds: int) -> tuple[list[float], list[Any]]:
    """Each entry's fastest call in seconds, over `rounds` turns each, and its result."""
    results = [worker.ask("prepare", slot, *workload) for slot, (worker, workload) in enumerate(entries)]
    turns = [[worker.ask("time", slot) for slot, (worker, _) in enumerate(entries)] for _ in range(rounds)]
    return [min(times) for times in zip(*turns, strict=True)], results


def fastest(call: Call, duration: float = 0.025, least_calls: int = 2) -> float:
    times: list[float] = []
    end = time.perf_counter() + duration
    while len(times) < least_calls or time.perf_counter() < end:
        times.append(seconds(call))
    return min(times)


def mean_time(call: Call, duration: float) -> float:
    calls, start = 0, time.perf_counter()
    while time.perf_counter() < start + duration:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def as_numpy(result: Any) -> np.ndarray:
    return np.asarray(result.detach().numpy() if hasattr(result, "detach") else result)


def serve(name: str, threads: int) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    engine, calls = resolve_name(f"engines.{name}")(threads), {}
    while True:
        verb, *arguments = pickle.load(sys.stdin.buffer)
        answer = None
        if verb == "prepare":
            slot, method, *workload = arguments
            calls[slot] = getattr(engine, method)(*workload)
            answer = as_numpy(calls[slot]())
        elif verb == "time":
            answer = fastest(calls[arguments[0]], *arguments[1:])
        elif verb == "mean_time":
            answer = mean_time(calls[arguments[0]], arguments[1])
        elif verb != "ready":
            answer = getattr(engine, verb)(*arguments)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))

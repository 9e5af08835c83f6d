"""Counts the launches of a ResNet-18 training step and of a frozen ResNet-50, and times the host's share of each.

Run it under tools/hostcuda/run. The stand-in counts these launches and skips their kernels, so the times hold all of
convdrop's own work and none of a driver's or a GPU's.
"""

import argparse
import ctypes
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import resnets

import convdrop as cd

Call = Callable[[], object]
MOST_IN_TRAINING, MOST_WHEN_FROZEN = 300, 70


class Cost(NamedTuple):
    launches: int
    milliseconds: float


@contextmanager
def skipping_kernels() -> Iterator[ctypes.CDLL]:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.hostcudaSkipKernels(1)
    try:
        yield driver
    finally:
        driver.hostcudaSkipKernels(0)


def cost_of(call: Call, rounds: int) -> Cost:
    """Of a warm call, at its quickest."""
    with skipping_kernels() as driver:
        times = []
        for _ in range(3 + rounds):
            before, start = driver.hostcudaCount(b"launches"), time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return Cost(driver.hostcudaCount(b"launches") - before, 1e3 * min(times))


def training_step(width: int = 64, batch: int = 32, size: int = 224) -> Call:
    images, labels = cd.zeros(batch, 3, size, size).to("cuda"), cd.zeros(batch, dtype=cd.int64).to("cuda")
    return resnets.training_step(cd, resnets.resnet(cd, 18, width).to("cuda"), images, labels)


def frozen_call(width: int = 64, size: int = 224) -> Call:
    frozen, image = cd.freeze(resnets.resnet(cd, 50, width).eval().to("cuda")), cd.randn(1, 3, size, size).to("cuda")
    return lambda: frozen(image)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="DIR", help="a built checkout, whose training step is measured too")
    parser.add_argument("--only-training", action="store_true", help="leave out the frozen model")
    parser.add_argument("--rounds", type=int, default=100, help="default: %(default)s")
    options = parser.parse_args()
    if not cd.cuda.is_available() or "stand-in" not in cd.cuda.get_device_name():
        parser.error("only the stand-in counts launches. Put tools/hostcuda/run in front of the command.")
    training = cost_of(training_step(), options.rounds)
    print(f"ResNet-18 training step: {training.launches} launches, {training.milliseconds:.2f} ms on the host")
    if options.against:
        command = [sys.executable, __file__, "--only-training", f"--rounds={options.rounds}"]
        path = f"{options.against}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
        line = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, stdout=subprocess.PIPE, text=True).stdout
        if not line:
            sys.exit(f"the step did not run in {options.against}. Build that checkout in place first.")
        share = training.milliseconds / float(*re.findall(r"([\d.]+) ms", line))
        print(f"In {options.against}, {line.strip()}. Ours takes {share:.3f} of that.")
    if not options.only_training:
        frozen = cost_of(frozen_call(), options.rounds)
        print(f"Frozen ResNet-50: {frozen.launches} launches, {frozen.milliseconds:.3f} ms on the host")
        if training.launches > MOST_IN_TRAINING or frozen.launches > MOST_WHEN_FROZEN:
            sys.exit(f"The most are {MOST_IN_TRAINING} and {MOST_WHEN_FROZEN} launches.")


if __name__ == "__main__":
    main()

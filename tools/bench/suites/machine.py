"""The processor and the versions that a run had."""

import platform
from pathlib import Path

from run import Run


def machine(run: Run) -> None:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.machine()
    print(f"\n{processor}, {run.ours.ask('isa')}, {run.threads} threads, the best of {run.rounds} turns.", end=" ")
    print(f"convdrop {run.ours.ask('version')}, PyTorch {run.torch.ask('version')}.")

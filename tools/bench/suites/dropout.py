"""Dropout against PyTorch's, and against a plain copy."""

import math

import numpy as np

from report import check, heading, row
from run import Run
from workers import race
from workloads.layers import LAYOUTS, operand


def dropout(run: Run) -> None:
    columns = ["Elements", "Layout", "ns an element", "Of a copy's time", "PyTorch, ns", "Against PyTorch"]
    heading("Dropout at p=0.3, on shapes of (N, 64, 32, 32)", columns)
    for layout in LAYOUTS:
        for batch in (1, 4, 16, 64, 256):
            shape, p = [batch, 64, 32, 32], 0.3
            count, workload = math.prod(shape), ("dropout", shape, layout, p)
            entries = [(run.ours, workload), (run.torch, workload), (run.machine, ("copy", count))]
            (ours, peer, copy), (found, _, _) = race(entries, run.rounds)
            check("dropout", found, np.where(found == 0, 0, operand(shape, layout, "float32", 0) / (1 - p)))
            check("the share dropped", np.mean(found == 0), np.float64(p), 0.03)
            times = [f"{ours / count * 1e9:.2f}", f"{ours / copy:.2f}x", f"{peer / count * 1e9:.1f}"]
            row([f"{count:,}", layout, *times, f"{peer / ours:.1f}x"])

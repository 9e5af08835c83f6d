"""The tables of `explain` and `profile`."""

import time
from collections.abc import Sequence
from statistics import median
from typing import Any

from convdrop._backend import HOST
from convdrop._freeze.prepared import Prepared
from convdrop._freeze.reports import roofline
from convdrop._freeze.reports.summary import Summary, shape_text

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 5, 50, 0.5
_MOST_SHAPES = 4


def _table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([f"{text:{side}{width}}" for text, side, width in zip(row, alignments, widths, strict=True)])
        for row in rows
    ]
    return "\n".join(map(str.rstrip, lines))


def _heading(prepared: Prepared) -> str:
    shapes = [shape_text(shape) for shape, _, _ in prepared.inputs]
    inputs = ", ".join(shapes[:_MOST_SHAPES])
    if len(shapes) > _MOST_SHAPES:
        inputs += f" and {len(shapes) - _MOST_SHAPES} more"
    steps, constants = prepared.summaries(), sum([slot.size for slot in prepared.constants])
    constants += getattr(prepared.program, "packed_bytes", 0)
    return (
        f"{len(steps)} steps for {inputs or 'no tensors'}: {sum([each.flops for each in steps]) / 1e9:.3g} GFLOP, "
        f"{constants / 1e6:.1f} MB of constants, {prepared.program.scratch_bytes / 1e6:.1f} MB for each running call"
    )


def explanation(prepared: Prepared) -> str:
    rows = [(str(at), step.description, step.result, step.kernel) for at, step in enumerate(prepared.summaries())]
    lines = [_heading(prepared), _table([("", "step", "result", "kernel"), *rows], "><<<")]
    if prepared.inexact:
        lines += ["These run in PyTorch, and may change bits:", *[f"  {each}" for each in prepared.inexact]]
    return "\n".join(lines)


def _limit(step: Summary) -> tuple[float, str]:
    """The nanoseconds that the step would take at the peak that binds it, and that peak's name."""
    flops, size = step.flops, step.traffic
    computing = flops / roofline.flops(step.dtype) if flops and step.dtype is not None else 0
    return max((computing, "FMA"), (size / roofline.bandwidth(size) if size else 0, "copy"))


def _median_times(prepared: Prepared, tensors: Sequence[Any], addresses: Sequence[int]) -> list[float]:
    """Of each step, in nanoseconds."""
    _held, operands = prepared.operands(tensors, addresses)
    runs: list[list[int]] = []
    end = time.perf_counter() + _SECONDS
    while len(runs) < _LEAST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < end):
        runs.append(prepared.program.timed(*operands))
    return [max(median(each), 1) for each in zip(*runs, strict=True)]


def profile(prepared: Prepared, tensors: Sequence[Any], addresses: Sequence[int]) -> str:
    times = _median_times(prepared, tensors, addresses)
    total, steps, has_peaks = sum(times), prepared.summaries(), prepared.backend is HOST
    rows = [("", "step", "result", "µs", "of all", "GFLOP/s", "GB/s", "of peak", "", "kernel")]
    kinds: dict[str, float] = {}
    for at, (step, taken) in enumerate(zip(steps, times, strict=True)):
        least, peak = _limit(step) if has_peaks else (0, "")
        rates = f"{step.flops / taken:.1f}" if step.flops else "", f"{step.traffic / taken:.1f}"
        shares = f"{taken / 1e3:.1f}", f"{taken / total:.1%}", *rates, f"{least / taken:.0%}" * has_peaks
        rows.append((str(at), step.description, step.result, *shares, peak, step.kernel))
        kinds[step.name] = kinds.get(step.name, 0) + taken
    parts = [f"{name} {taken / 1e6:.2f}" for name, taken in sorted(kinds.items(), key=lambda pair: -pair[1])]
    products = {step.dtype for step in steps if has_peaks and step.flops and step.dtype is not None}
    ceilings = [f"The FMA peak in {dtype} is {roofline.flops(dtype):.0f} GFLOP/s." for dtype in products]
    return "\n".join(
        [_heading(prepared), _table(rows, "><<>>>>><<"), f"{total / 1e6:.2f} ms: {', '.join(parts)}.", *ceilings]
    )

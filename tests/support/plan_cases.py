"""The record of the planner's choices for the benchmark's layers and 2,000 seeded geometries.

`python tests/support/plan_cases.py` prints every choice, to compare two checkouts with `diff`. After a deliberate
change, `--write` puts their digests in tests/conv/plans.txt.
"""

import argparse
import json
import math
import random
import zlib
from pathlib import Path
from typing import NamedTuple

from convdrop._backend.cpu import planner
from convdrop._core import geometry as _geometry
from convdrop._core import layout as _layout

RECORD = Path(__file__).parents[1] / "conv/plans.txt"
SEEDS_PER_LINE = 40
# The primitives, and whether their weights are packed ahead of time.
COLUMNS = {
    "eager": (("forward", False), ("input_grad", False), ("weight_grad", False)),
    "packed": (("forward", True),),
}
# The fields of the planner's Machine that describe the registers.
INSTRUCTION_SETS = {
    "avx512": (64, (10, 10, 9, 6, 5, 4), 7, 12),
    "avx2": (32, (10, 6, 4, 3, 2, 2), 0, 0),
    "neon": (16, (10, 10, 9, 6, 5, 4), 0, 0),
    "scalar": (4, (10, 6, 4, 3, 2, 2), 0, 0),
}
MACHINES = [(isa, family) for isa in INSTRUCTION_SETS for family in planner.FAMILIES]


class Case(NamedTuple):
    name: str
    geometry: _geometry.Geometry
    strides: tuple  # of the input, the weight and the output, in elements
    itemsize: int
    threads: int
    may_skip: bool


def strides_of(shape, layout):
    rank = len(shape)
    order = {"channels_last": (0, *range(2, rank), 1), "column_major": range(rank - 1, -1, -1)}.get(layout, range(rank))
    scale = {"sliced": 2, "reversed": -1, "broadcast": 0}.get(layout, 1)
    return tuple(scale * stride for stride in _layout.dense_strides(shape, order))


def case(name, geometry, layouts, itemsize=4, threads=2, may_skip=True):
    shapes = geometry.input_shape, geometry.weight_shape, geometry.output_shape
    return Case(name, geometry, tuple(map(strides_of, shapes, layouts)), itemsize, threads, may_skip)


def benchmark_cases():
    for file in ("conv_layers.json", "unseen_layers.json"):
        for layer in json.loads((Path(__file__).parents[2] / "tools/bench/workloads" / file).read_text()):
            x, w = tuple(layer["input"]), tuple(layer["weight"])
            first, last = (layer["stride"], layer["padding"]), (layer["dilation"], layer["groups"])
            if layer["transposed"]:
                geometry = _geometry.transposed("plan", len(w) - 2, x, w, *first, 0, *last)
            else:
                geometry = _geometry.forward("plan", len(w) - 2, x, w, *first, *last)
            for layout in ("default", "channels_last"):
                yield case(f"{layer['name']} {layout}", geometry, [layout] * 3)


def seeded_case(seed):
    """Mostly the kinds of layer that networks have, at sizes from one element to far beyond the caches."""
    # Only random() is promised to give the same sequence in every version of Python.
    draw = random.Random(seed).random

    def pick(*options):
        return options[int(draw() * len(options))]

    kind = pick("dense", "dense", "dense", "pointwise", "depthwise", "depthwise", "grouped", "first", "last")
    rank = pick(1, 2, 2, 2, 2, 3)
    widths = 5, 8, 13, 16, 24, 32, 48, 64, 96, 100, 128, 256, 320, 512, 1024, 2048
    groups, channels, out_channels = 1, pick(*widths), pick(*widths)
    if kind == "depthwise":
        groups, channels, out_channels = pick(3, *widths), 1, pick(1, 1, 1, 1, 2)
    elif kind == "grouped":
        groups, channels = pick(2, 3, 8, 16, 32, 35), pick(2, 3, 4, 4, 8, 16)
        out_channels = pick(channels, channels, 1, 9, 32)
    elif kind == "first":
        channels = pick(1, 1, 2, 3, 4)
    elif kind == "last":
        out_channels = pick(1, 2, 3, 4)

    def per_axis(*options):
        alike = pick(*options)
        return tuple(alike if draw() < 0.9 else pick(*options) for _ in range(rank))

    kernel = (1,) * rank if kind == "pointwise" else per_axis(1, 2, 3, 3, 3, 3, 3, 4, 5, 7, 11 if rank < 3 else 3)
    stride, dilation = per_axis(1, 1, 1, 1, 1, 2, 2, 3, 4), per_axis(1, 1, 1, 1, 1, 1, 1, 2, 6)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    side = pick("same", "same", "same", "same", 0, 0, 1, 3)
    padding = tuple(span // 2 if side == "same" else side for span in spans)
    longest = (40_000, 300, 48)[rank - 1]
    lengths = per_axis(7, 14, 32, 56, *(math.ceil(longest * draw() ** 2) for _ in range(6)))
    size = [max(length, span - 2 * pad) for length, span, pad in zip(lengths, spans, padding, strict=True)]
    x, w = (pick(1, 1, 2, 3, 8, 8, 64), groups * channels, *size), (groups * out_channels, channels, *kernel)
    geometry = _geometry.forward("plan", rank, x, w, stride, padding, dilation, groups)
    usual = pick("default", "channels_last")
    unusual = "default", "channels_last", "column_major", "sliced", "reversed", "broadcast"
    layouts = [usual if draw() < 0.9 else pick(*unusual) for _ in range(3)]
    return case(f"seed {seed}", geometry, layouts, pick(4, 4, 4, 8), pick(1, 2, 2, 4, 7, 16, 64), draw() < 0.9)


def groups():
    """Each line's name, and its pairs of a case and a machine. The seeds take the machines in turn."""
    for each in benchmark_cases():
        yield each.name, [(each, machine) for machine in MACHINES]
    for first in range(0, 2000, SEEDS_PER_LINE):
        seeds = range(first, first + SEEDS_PER_LINE)
        yield f"seeds {first} to {seeds[-1]}", [(seeded_case(seed), MACHINES[seed % len(MACHINES)]) for seed in seeds]


def choices(pairs, column):
    for each, (isa, family) in pairs:
        machine = planner.Machine(isa, *INSTRUCTION_SETS[isa], planner.FAMILIES[family], each.threads)
        for primitive, is_packed in COLUMNS[column]:
            arguments = each.geometry, each.strides, each.itemsize, machine, each.may_skip, is_packed
            plan = planner.plan_convolution(primitive, *arguments)
            calls = [
                (call.kernel, call.traits, call.tiles, call.skips_padding, call.scratch.workers) for call in plan.calls
            ]
            yield f"{each.name}, {column} {primitive}, {isa}, {family}: {plan.strategy} {calls}"


def record():
    """A digest for each of the COLUMNS, and then the name of what they cover."""
    lines = []
    for name, pairs in groups():
        digests = [f"{zlib.crc32(' '.join(choices(pairs, column)).encode()):08x}" for column in COLUMNS]
        lines.append(" ".join([*digests, name]))
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    if parser.parse_args().write:
        RECORD.write_text("\n".join(record()) + "\n")
    else:
        print(*[line for _, pairs in groups() for column in COLUMNS for line in choices(pairs, column)], sep="\n")

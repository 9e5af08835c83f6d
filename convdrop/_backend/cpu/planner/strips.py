"""Cuts consecutive layers into strips of rows, each of which one thread takes through all of them.

The values between the layers then stay in that core's L2. Rows that two strips need are computed by both.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from convdrop._backend.cpu.planner.machine import Machine
from convdrop._backend.cpu.planner.tuning import Tuning
from convdrop._core.counts import ceil_div, round_up
from convdrop._core.geometry import Geometry


class Strip(NamedTuple):
    """A range of the first spatial axis, in one sample."""

    geometries: tuple[Geometry, ...]
    first_rows: tuple[int, ...]  # of the first layer's source, and then of each layer's output


def _strip(layers: Sequence[Geometry], first: int, end: int) -> Strip:
    """The part that gives these rows of the last layer's output."""
    geometries, first_rows = list[Geometry](), [first]
    for layer in reversed(layers):
        rows, top = end - first, first * layer.stride[0] - layer.padding[0]
        bottom = top + (rows - 1) * layer.stride[0] + (layer.kernel[0] - 1) * layer.dilation[0] + 1
        first, end = max(0, top), min(layer.input_size[0], bottom)
        part = layer._replace(
            batch=1,
            input_size=(end - first, *layer.input_size[1:]),
            output_size=(rows, *layer.output_size[1:]),
            padding=(first - top, *layer.padding[1:]),
        )
        geometries.insert(0, part)
        first_rows.insert(0, first)
    return Strip(tuple(geometries), tuple(first_rows))


def _work(layers: Sequence[Geometry], tuning: Tuning) -> int:
    """For one sample. The depthwise kernel computes whole bands of rows."""
    work = 0
    for layer in layers:
        rows = round_up(layer.output_size[0], tuning.depthwise_band_multiple if layer.groups > 1 else 1)
        depth = prod(layer.weight_shape[1:]) + tuning.finish_work
        work += rows * prod(layer.output_size[1:]) * layer.out_channels * depth
    return work


def plan_strips(layers: Sequence[Geometry], itemsize: int, machine: Machine) -> list[Strip]:
    """Those of one sample, or none if the layers are better run whole."""
    tuning, threads, samples, rows = machine.tuning, machine.threads, layers[0].batch, layers[-1].output_size[0]
    between = sum([prod(layer.output_shape[1:]) for layer in layers[:-1]])
    most_work = _work(layers, tuning) + tuning.strip_extra_work * between
    if samples * between < threads * tuning.least_strip_values:
        return []
    # Where strips are few, each thread must get as many as the others.
    multiple = 1 if samples >= tuning.balanced_tasks_per_worker * threads else threads // gcd(samples, threads)
    count = min(round_up(ceil_div(between * itemsize, tuning.strip_bytes), multiple), rows // multiple * multiple)
    while count and count * samples > 1:
        strips = [_strip(layers, rows * at // count, rows * (at + 1) // count) for at in range(count)]
        reads_something = all(layer.input_size[0] > 0 for strip in strips for layer in strip.geometries)
        if reads_something and sum([_work(strip.geometries, tuning) for strip in strips]) <= most_work:
            return strips
        count = min(count - multiple, round_up(count * 3 // 4, multiple))
    return []

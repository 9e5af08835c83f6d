"""Convolutions whose reduction is too long for one chain. They are weight gradients with the axes' parts exchanged.

A weight gradient sums over (sample, position) in chunks that it merges pairwise, and has one result for each tap. With
channels as its samples, taps as its positions and positions as its taps, that sum is a forward convolution.
"""

from collections.abc import Iterator
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from convdrop import _host
from convdrop._array import Array
from convdrop._backend.protocol import LONGEST_CHAIN
from convdrop._core.geometry import Geometry


def is_long(geometry: Geometry, transposed: bool) -> bool:
    """Whether the chain of any output is."""
    terms = prod(geometry.kernel) * (geometry.out_channels if transposed else geometry.in_channels) // geometry.groups
    if terms <= LONGEST_CHAIN:
        return False
    return not transposed or any(_terms(geometry, phases) > LONGEST_CHAIN for phases in _phases(geometry))


def forward(out: Array, x: Array, weight: Array, bias: Array | None, geometry: Geometry) -> None:
    batch, in_channels, out_channels, groups, input_size, output_size, kernel, stride, padding, dilation = geometry
    channels, spatial = in_channels // groups, range(2, len(x.shape))
    for axis, (size, outputs, side) in enumerate(zip(input_size, output_size, padding, strict=True)):
        if outputs == 1 and not side and (kernel[axis] - 1) * dilation[axis] >= size:
            # A backend takes one tap with no padding before it to have none after it either. A second output is a tap.
            wider = geometry._replace(output_size=(*output_size[:axis], 2, *output_size[axis + 1 :]))
            both = out.empty_like(wider.output_shape)
            forward(both, x, weight, bias, wider)
            out.fill(both.narrowed(2 + axis, range(1)))
            return
    exchanged = Geometry(
        channels, groups * batch, out_channels, groups, input_size, kernel, output_size, dilation, padding, stride
    )
    by_group = x.reshaped((batch, groups, channels, *input_size)).permuted((2, 1, 0, *[at + 1 for at in spatial]))
    results, taps = (each.permuted((1, 0, *spatial)) for each in (out, weight))
    out.storage.backend.conv_weight_grad(results, by_group.reshaped(exchanged.input_shape), taps, exchanged)
    if bias is not None:
        out.assign("add", out, bias.view((out_channels, *[1] * len(spatial)), (bias.strides[0], *[0] * len(spatial))))


class _Phase(NamedTuple):
    """On one axis of a transposed convolution, the outputs that share their taps. They are a plain convolution."""

    outputs: range
    taps: range  # descending, so that the positions that they read ascend
    start: int  # the position that the first tap of the first output reads
    dilation: int


def _phases(geometry: Geometry) -> Iterator[tuple[_Phase, ...]]:
    def of_axis(size: int, kernel: int, stride: int, padding: int, dilation: int) -> Iterator[_Phase]:
        common = gcd(stride, dilation)
        period = stride // common
        for last in range(kernel - 1, max(kernel - period, 0) - 1, -1):
            first = (last * dilation - padding) % stride
            if first < size:
                start = (first + padding - last * dilation) // stride
                yield _Phase(range(first, size, stride), range(last, -1, -period), start, dilation // common)

    axes = geometry.input_size, geometry.kernel, geometry.stride, geometry.padding, geometry.dilation
    return product(*map(of_axis, *axes))


def _terms(geometry: Geometry, phases: tuple[_Phase, ...]) -> int:
    return prod([len(phase.taps) for phase in phases]) * geometry.out_channels // geometry.groups


def input_grad(out: Array, g: Array, weight: Array, bias: Array | None, geometry: Geometry) -> None:
    batch, in_channels, out_channels, groups = geometry[:4]
    long = [phases for phases in _phases(geometry) if _terms(geometry, phases) > LONGEST_CHAIN]
    if sum(prod([len(phase.outputs) for phase in phases]) for phases in long) < prod(geometry.input_size):
        # The other outputs keep their single chains.
        out.storage.backend.conv_input_grad(out, g, weight, bias, geometry)
    split = weight.reshaped((groups, out_channels // groups, *weight.shape[1:]))
    transposed = split.permuted((0, 2, 1, *range(3, len(split.shape))))
    transposed = transposed.reshaped((in_channels, out_channels // groups, *geometry.kernel))
    for phases in long:
        target, source, taps = out, g, transposed
        for axis, phase in enumerate(phases, 2):
            target, taps = target.narrowed(axis, phase.outputs), taps.narrowed(axis, phase.taps)
            source = source.narrowed(axis, range(max(phase.start, 0), g.shape[axis]))
        if not source.size:
            zero = _host.scalar(0, g.dtype, g.storage.backend)
            source = zero.broadcast_to((batch, out_channels, *[1] * len(phases)))
        sizes = source.shape[2:], target.shape[2:], taps.shape[2:]
        padding, dilation = zip(*[(max(-phase.start, 0), phase.dilation) for phase in phases], strict=True)
        part = Geometry(batch, out_channels, in_channels, groups, *sizes, (1,) * len(phases), padding, dilation)
        dense = target if target.shape == out.shape else target.empty_like()
        forward(dense, source, taps, bias, part)
        if dense is not target:
            target.fill(dense)

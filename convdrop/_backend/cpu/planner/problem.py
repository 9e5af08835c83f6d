"""A convolution primitive in the form that every strategy reads: four axes of positions, and strides in bytes.

Each primitive has an *output*, which is the activation with one element for each position, and a *source*, which is
the activation that the taps read. The weight gradient reads both: its "output" is the gradient of the forward one.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from math import gcd
from typing import NamedTuple

from convdrop._backend.cpu.planner.machine import Machine
from convdrop._backend.cpu.planner.sizes import CACHE_LINE
from convdrop._core.counts import ceil_div, round_up
from convdrop._core.geometry import Geometry
from convdrop._core.layout import Strides

POSITION_AXES = 4


class AxisStrides(NamedTuple):
    source: int
    output: int
    weight: int


class ChannelStrides(NamedTuple):
    source_group: int
    source_channel: int
    output_group: int
    output_channel: int
    weight_group: int
    weight_out_channel: int
    weight_in_channel: int


class ActivationStrides(NamedTuple):
    """In the order of the native code's six axes. A batch of images is a volume of planes."""

    volume: int
    plane: int
    row: int
    column: int
    group: int
    channel: int


class WeightStrides(NamedTuple):
    """In the order of those six axes too: three of taps, and three of channels."""

    plane: int
    row: int
    column: int
    in_channel: int
    group: int
    out_channel: int


class Axis:
    """One axis of the positions. Position i has step i // phases, at which a tap reads step * stride + offset(tap).

    A transposed axis has one phase for each remainder of the convolution's stride, and then its own stride is 1.
    """

    def __init__(
        self,
        size: int,
        source_size: int,
        taps: int,
        stride: int,
        dilation: int,
        padding: int,
        transposed: bool,
        strides: AxisStrides,
    ) -> None:
        self.size, self.source_size, self.taps = size, source_size, taps
        self.dilation, self.padding, self.transposed, self.strides = dilation, padding, transposed, strides
        self.phases, self.stride = (stride, 1) if transposed else (1, stride)
        self.pointwise = taps == stride == 1 and padding == 0 and size == source_size
        self.steps = ceil_div(size, self.phases)
        first, last = self.offset(0), self.offset(taps - 1)
        self.lowest_offset, self.highest_offset = (last, first) if transposed else (first, last)
        self.reach = self.highest_offset - self.lowest_offset
        self.pads = self.lowest_offset < 0 or (self.steps - 1) * self.stride + self.highest_offset >= source_size
        self._padded_share: float | None = None

    @staticmethod
    def plain(size: int, source_stride: int, output_stride: int) -> "Axis":
        """An axis along which each output reads its own position."""
        return Axis(size, size, 1, 1, 1, 0, False, AxisStrides(source_stride, output_stride, 0))

    def offset(self, tap: int) -> int:
        reach = tap * self.dilation - self.padding
        return -(reach // self.phases) if self.transposed else reach

    def padding_after(self) -> int:
        """How many positions past the source's end the last step reads."""
        return max(0, (self.steps - 1) * self.stride + self.highest_offset + 1 - self.source_size)

    def padded_share(self) -> float:
        """The share of the (step, tap) pairs that read padding."""
        if self._padded_share is None:
            inside = 0
            for offset in map(self.offset, range(self.taps)):
                end = min(self.steps, ceil_div(self.source_size - offset, self.stride))
                inside += max(0, end - max(0, ceil_div(-offset, self.stride)))
            self._padded_share = 1 - inside / (self.steps * self.taps)
        return self._padded_share

    def idle_share(self) -> float:
        """The share of the taps that read padding at every step, as in a kernel of over twice the plane's size."""
        if not self.pads or self.reach < self.source_size:
            return 0
        last = (self.steps - 1) * self.stride
        return 1 - sum([-last <= self.offset(tap) < self.source_size for tap in range(self.taps)]) / self.taps

    def ends_meet_the_source(self) -> bool:
        """Whether the taps of the first step and of the last reach past the padding."""
        return self.highest_offset >= 0 and (self.size - 1) * self.stride + self.lowest_offset < self.source_size

    def _class_starts(self) -> list[int]:
        """The steps at which some tap enters the source or leaves it, after step 0."""
        offsets = [self.offset(tap) for tap in range(self.taps)]
        edges = {ceil_div(edge - offset, self.stride) for offset in offsets for edge in (0, self.source_size)}
        return [0, *sorted([edge for edge in edges if 0 < edge < self.steps])]

    def classes(self) -> int:
        """About how many ranges of steps there are that use different taps."""
        return len(self._class_starts())

    def spans(self, side: int, skips: bool) -> Counter[tuple[int, int]]:
        """The ranges that boxes and classes cut an axis of one phase into, counted by their steps and taps."""
        starts, found = self._class_starts() if skips else [0], Counter[tuple[int, int]]()
        for first, end in pairwise([*starts, self.steps]):
            taps = self.taps
            if skips:
                taps = sum([0 <= first * self.stride + self.offset(tap) < self.source_size for tap in range(taps)])
            head = min(end - first, -first % side)
            whole, tail = divmod(end - first - head, side)
            for steps, count in (head, 1), (side, whole), (tail, 1):
                if steps and count:
                    found[steps, taps] += count
        return found

    def strips(self, length: int, deinterleave: bool) -> tuple[int, int, int]:
        """How a window holds the source of `length` positions: its strips, their entries, and the entries' spacing.

        With `deinterleave`, each step lies one entry after the last at any stride, as a vector of points needs.
        """
        phases = self.phases
        # A box that is no multiple of the phases may straddle one more step.
        steps = length if phases == 1 else ceil_div(length, phases) + (length < self.size and length % phases != 0)
        if not deinterleave and self.dilation == 1 and self.taps >= self.stride:
            return 1, (steps - 1) * self.stride + 1 + self.reach, 1
        if self.transposed:
            return (1, steps + self.reach, 1) if self.dilation <= steps * phases else (self.taps, steps, 1)
        common = gcd(self.stride, self.dilation)
        period, gap = self.stride // common, self.dilation // common
        if gap > steps:
            return self.taps, steps, self.stride
        return min(period, self.taps), steps + (self.taps - 1) // period * gap, self.stride


_UNIT_AXIS = Axis.plain(1, 0, 0)


def _collapsed(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Exactly four axes. Pointwise neighbours that continue each other in memory become one."""
    kept: list[Axis] = []
    for axis in axes:
        if axis.size == axis.taps == 1 and axis.padding == 0:
            continue
        source, output, _ = axis.strides
        continues = axis.pointwise and kept and kept[-1].strides[:2] == (source * axis.size, output * axis.size)
        if continues and kept[-1].pointwise:
            kept[-1] = Axis.plain(kept[-1].size * axis.size, source, output)
        else:
            kept.append(axis)
    return (_UNIT_AXIS,) * (POSITION_AXES - len(kept)) + tuple(kept)


def _is_planar(strides: ActivationStrides, positions: int, groups: int, channels: int) -> bool:
    """Whether neighbouring positions lie closer than neighbouring channels."""
    if channels * groups == 1:
        return True
    return positions > 1 and abs(strides.column) < abs(strides.channel if channels > 1 else strides.group)


class Problem:
    """What to compute, and on what machine. `in_channels` and `out_channels` are those of one group.

    With `may_skip`, a plan may leave out the taps that read padding. Its runner must then give up if it meets an
    Inf or a NaN, whose product with those zeros would have been NaN. With `is_packed`, the weights are packed
    ahead of time, for nothing, wherever a strategy names a `packing`.
    """

    def __init__(
        self,
        axes: Sequence[Axis],
        groups: int,
        in_channels: int,
        out_channels: int,
        strides: ChannelStrides,
        itemsize: int,
        machine: Machine,
        may_skip: bool,
        is_packed: bool = False,
    ) -> None:
        self.axes = volumes, planes, height, width = _collapsed(axes)
        self.height, self.width = height, width
        self.groups, self.in_channels, self.out_channels = groups, in_channels, out_channels
        self.channel_strides, self.itemsize, self.may_skip = strides, itemsize, may_skip
        self.machine, self.tuning, self.is_packed = machine, machine.tuning, is_packed

        source, output, weight = zip(volumes.strides, planes.strides, height.strides, width.strides, strict=True)
        self.source_strides = ActivationStrides._make((*source, strides.source_group, strides.source_channel))
        self.output_strides = ActivationStrides._make((*output, strides.output_group, strides.output_channel))
        self.weight_strides = WeightStrides._make(
            (*weight[1:], strides.weight_in_channel, strides.weight_group, strides.weight_out_channel)
        )
        self.sizes = volumes.size, planes.size, height.size, width.size
        self.positions = volumes.size * planes.size * height.size * width.size
        self.taps = volumes.taps * planes.taps * height.taps * width.taps
        self.planar_source = _is_planar(self.source_strides, self.positions, groups, in_channels)
        self.planar_output = _is_planar(self.output_strides, self.positions, groups, out_channels)

        self.vector = max(1, machine.vector_bytes // itemsize)  # in elements
        self.vector_bytes = self.vector * itemsize
        self.wide_vectors = self.vector_bytes == CACHE_LINE

    def rewritten(
        self, axes: Sequence[Axis], groups: int, in_channels: int, out_channels: int, strides: ChannelStrides
    ) -> "Problem":
        return Problem(axes, groups, in_channels, out_channels, strides, self.itemsize, self.machine, self.may_skip)

    @property
    def batch(self) -> Axis:
        """Of a problem that `is_batch_of_planes`."""
        return self.axes[1]

    def packed_strides(self) -> tuple[int, ...]:
        """The weights' strides, but 0 along axes of one tap, which come and go with the shape of the activations."""
        along_taps = [axis.strides.weight if axis.taps > 1 else 0 for axis in self.axes]
        return *along_taps, self.weight_strides.in_channel, self.weight_strides.group, self.weight_strides.out_channel

    def is_batch_of_planes(self) -> bool:
        """Whether only the last two axes have taps, and only one other is left."""
        return self.axes[0].size == self.axes[0].taps == 1 and self.axes[1].pointwise

    def has_dense_rows(self) -> bool:
        return self.source_strides.column == self.output_strides.column == self.itemsize

    def has_dense_groups(self) -> bool:
        """Whether both activations have at least a vector of groups side by side."""
        dense = self.source_strides.group == self.output_strides.group == self.itemsize
        return dense and self.groups >= max(2, self.vector)

    def row_bytes(self) -> int:
        """The most that a row of either activation spans."""
        width = self.width
        pixel = self.itemsize * (self.groups if self.has_dense_groups() else 1)
        return max((width.source_size - 1) * width.strides.source, (width.size - 1) * width.strides.output) + pixel

    def box_of(self, positions: int, width_multiple: int = 1) -> list[int]:
        """The sides of the most even boxes of at most about `positions`. Each is a range in row-major order."""
        box = []
        for axis in reversed(self.axes):
            side = size = axis.size
            if positions < size:
                phases = axis.phases
                together = phases <= self.tuning.most_phases_together or positions >= phases
                multiple = (phases if together else 1) * width_multiple
                boxes = ceil_div(size, max(multiple, positions // multiple * multiple))
                side = min(size, round_up(ceil_div(size, boxes), multiple))
                if phases < side < size:
                    side = side // phases * phases
            box.append(side)
            positions, width_multiple = positions // size or 1, 1
        box.reverse()
        return box

    def count_boxes(self, box: Sequence[int]) -> int:
        count = 1
        for size, side in zip(self.sizes, box, strict=True):
            count *= ceil_div(size, side)
        return count

    def window_entries(self, box: Sequence[int], deinterleave: bool = False) -> int:
        """The positions of the source that a box's window holds."""
        entries = 1
        for axis, side in zip(self.axes, box, strict=True):
            if axis.pointwise:
                entries *= side
            else:
                strips, length, _ = axis.strips(side, deinterleave)
                entries *= strips * length
        return entries


def describe_products(
    sizes: tuple[int, int, int, int],
    strides: tuple[Strides, Strides, Strides],
    chunked: bool,
    itemsize: int,
    machine: Machine,
) -> Problem:
    """A batch of matrix products as one group each. `sizes` are the batch, rows, depth and columns.

    `strides` are in elements, of the result and the two factors. With `chunked` it is a weight gradient, whose
    positions are the depth, and otherwise a forward pass, whose positions are the rows.
    """
    batch, rows, depth, columns = sizes
    out, left, right = ([stride * itemsize for stride in each] for each in strides)
    if chunked:
        axis, channels = Axis.plain(depth, left[2], right[1]), rows
        along = ChannelStrides(left[0], left[1], right[0], right[2], out[0], out[2], out[1])
    else:
        axis, channels = Axis.plain(rows, left[1], out[1]), depth
        along = ChannelStrides(left[0], left[2], out[0], out[2], right[0], right[2], right[1])
    return Problem([axis], batch, channels, columns, along, itemsize, machine, may_skip=False)


def describe(
    geometry: Geometry,
    transposed: bool,
    strides: tuple[Strides, Strides, Strides],
    itemsize: int,
    machine: Machine,
    may_skip: bool,
    is_packed: bool,
) -> Problem:
    """`strides` are in elements, of the arrays that are shaped like the forward pass's input, weight and output."""
    source, weight, output = ([stride * itemsize for stride in each] for each in strides)
    in_channels, out_channels = geometry.in_channels // geometry.groups, geometry.out_channels // geometry.groups
    sizes, source_sizes = geometry.output_size, geometry.input_size
    weight_group, weight_out, weight_in = out_channels * weight[0], weight[0], weight[1]
    if transposed:
        source, output, sizes, source_sizes = output, source, source_sizes, sizes
        in_channels, out_channels, weight_in, weight_out = out_channels, in_channels, weight_out, weight_in

    axes = [Axis.plain(geometry.batch, source[0], output[0])]
    for index, size in enumerate(sizes):
        taps, stride, padding = geometry.kernel[index], geometry.stride[index], geometry.padding[index]
        along = AxisStrides(source[2 + index], output[2 + index], weight[2 + index])
        if taps == 1 and padding == 0 and not transposed:
            # Only every stride-th position is read, and that is a view.
            axes.append(Axis.plain(size, along.source * stride if size > 1 else 0, along.output))
        else:
            dilation = geometry.dilation[index] if taps > 1 else 1
            axes.append(Axis(size, source_sizes[index], taps, stride, dilation, padding, transposed, along))
    channels = ChannelStrides(
        in_channels * source[1], source[1], out_channels * output[1], output[1], weight_group, weight_out, weight_in
    )
    return Problem(axes, geometry.groups, in_channels, out_channels, channels, itemsize, machine, may_skip, is_packed)

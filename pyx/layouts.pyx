"""The shapes of packed memory: windows, panels and staged results.

This runs once for each plan. The dictionaries that it returns become the structs of window.pxd and panels.pxd.
"""

from math import gcd, prod

from convdrop._native.kernels cimport kChannelLanes, kGroupLanes, kMaskedLanes, kMaxPixelGroup, kPointLanes
from convdrop._native.runtime import register_file

CHANNEL_LANES, POINT_LANES, GROUP_LANES, MASKED_LANES = <int>kChannelLanes, <int>kPointLanes, <int>kGroupLanes, <int>kMaskedLanes

# A window's innermost axis.
PLANAR, INTERLEAVED, UNITS, GROUPS, IN_PLACE = "positions", "channels", "one vector of groups", "all groups", "the source's"


cpdef ceil_div(a, b):
    return -(-a // b)


cpdef round_up(a, b):
    return -(-a // b) * b


def blocked(outer, width=1, inner=0):
    return {"width": width, "inner": inner, "outer": outer}


def spread(size):
    """A row pitch that does not send a column to a few cache sets."""
    return size + 64 if size % 512 == 0 else size


class Axis:
    """One axis of the positions. `strides` are in bytes: of the source, of the positions' array, and of the weights."""

    def __init__(self, size, source_size, taps, stride, dilation, padding, transposed, strides):
        self.size, self.source_size, self.taps, self.dilation, self.padding = size, source_size, taps, dilation, padding
        self.transposed, self.strides = transposed, strides
        self.phases, self.stride = (stride, 1) if transposed else (1, stride)
        self.pointwise = taps == stride == 1 and padding == 0 and size == source_size
        self.steps = ceil_div(size, self.phases)
        first, last = sorted((self.offset(0), self.offset(taps - 1)))
        self.reach = last - first
        self.pads = first < 0 or (self.steps - 1) * self.stride + last >= source_size

    @staticmethod
    def plain(size, strides):
        """An axis along which each output reads its own position."""
        return Axis(size, size, 1, 1, 1, 0, False, strides)

    def offset(self, tap):
        reach = tap * self.dilation - self.padding
        return -(reach // self.phases) if self.transposed else reach

    def padded_share(self):
        """How many of the (step, tap) pairs read padding."""
        inside = 0
        for tap in range(self.taps):
            offset = self.offset(tap)
            inside += max(0, min(self.steps, ceil_div(self.source_size - offset, self.stride)) - max(0, ceil_div(-offset, self.stride)))
        return 1 - inside / (self.steps * self.taps)

    def always_meets_the_source(self):
        """Whether each step of a forward axis has a tap that reads no padding."""
        last = (self.size - 1) * self.stride
        return self.offset(self.taps - 1) >= 0 and last + self.offset(0) < self.source_size and self.dilation <= self.source_size

    def classes(self):
        """About how many ranges of steps there are that use different taps."""
        edges = {ceil_div(edge - self.offset(tap), self.stride) for tap in range(self.taps) for edge in (0, self.source_size)}
        return 1 + sum([0 < edge < self.steps for edge in edges])

    def steps_in(self, box):
        # A box shorter than the stride may straddle two steps.
        return ceil_div(box, self.phases) + (box < self.size and box % self.phases != 0)

    def strips(self, box, dense):
        """The count, length and spacing of the strips for a box. Unless `dense`, each step is one entry on."""
        steps = self.steps_in(box)
        if dense and self.dilation == 1 and self.taps >= self.stride:
            return 1, (steps - 1) * self.stride + 1 + self.reach, 1
        if self.transposed:
            return (1, steps + self.reach, 1) if self.dilation <= steps * self.phases else (self.taps, steps, 1)
        common = gcd(self.stride, self.dilation)
        period, gap = self.stride // common, self.dilation // common
        if gap > steps:
            return self.taps, steps, self.stride
        return min(period, self.taps), steps + (self.taps - 1) // period * gap, self.stride


class Problem:
    """A convolution primitive, reduced to four position axes and the channels of one group.

    `arrays` holds (group stride, channel stride) of the source and of the positions' array,
    then (group stride, output channel stride, input channel stride) of the weights.
    """

    def __init__(self, axes, groups, channels, outs, arrays, itemsize):
        kept = []
        for axis in axes:
            if axis.size == axis.taps == 1 and axis.padding == 0:
                continue
            if kept and axis.pointwise and kept[-1].pointwise:
                if all([outer == inner * axis.size for outer, inner in zip(kept[-1].strides[:2], axis.strides)]):
                    axis = Axis.plain(kept.pop().size * axis.size, axis.strides)
            kept.append(axis)
        self.axes = [Axis.plain(1, (0, 0, 0))] * (4 - len(kept)) + kept
        self.groups, self.channels, self.outs, self.arrays, self.itemsize = groups, channels, outs, arrays, itemsize
        source, positions, (weight_group, weight_out, weight_channel) = arrays
        self.source_strides = [axis.strides[0] for axis in self.axes] + list(source)
        self.position_strides = [axis.strides[1] for axis in self.axes] + list(positions)
        self.weight_strides = [axis.strides[2] for axis in self.axes[1:]] + [weight_channel, weight_group, weight_out]
        self.positions = prod([axis.size for axis in self.axes])
        self.taps = prod([axis.taps for axis in self.axes])
        self.vector, self.tile_points, self.mask_registers, self.shallow_depth = register_file(itemsize)

    def is_planar(self, strides, channels):
        """Whether neighbouring positions lie closer than neighbouring channels."""
        if channels * self.groups == 1:
            return True
        return self.positions > 1 and abs(strides[3]) < abs(strides[5 if channels > 1 else 4])

    def is_stencil(self):
        """Whether this is a batch of the 3x3 depthwise convolutions of kernels/stencil.h."""
        outer, batch, height, width = self.axes
        stride = width.stride * width.phases
        shapes = {(axis.taps, axis.dilation, axis.stride * axis.phases) for axis in (height, width)}
        return (
            self.channels == self.outs == outer.size == 1
            and batch.pointwise
            and stride <= 2
            and shapes == {(3, 1, stride)}
            and max(height.padding, width.padding) <= 1
            and min(width.strides[:2]) > 0
            and self.row_bytes() <= 2 << 20
        )

    def has_pixel_kernel(self):
        """Whether this is of a shape that kernels/pixels.h and kernels/pixel_sums.h have in common."""
        outer, batch, _, width = self.axes
        group = self.channels
        first, last = sorted((width.offset(0), width.offset(width.taps - 1)))
        return (
            self.outs == group <= min(self.vector, kMaxPixelGroup) and group & (group - 1) == 0
            and 1 < self.vector <= self.groups * group and outer.size == outer.taps == 1 and batch.pointwise
            and (width.taps == 3 or group == 1 and width.taps in (5, 7)) and width.dilation == 1
            and last >= 0 and (width.size - 1) * width.stride + first < width.source_size
        )

    def channel_strides(self):
        """For each activation, the stride of all its channels as one axis. None if its groups do not follow on."""
        return [
            group if count == 1 else channel if group == count * channel else None
            for (group, channel), count in zip(self.arrays, (self.channels, self.outs))
        ]

    def has_dense_groups(self):
        return self.source_strides[4] == self.position_strides[4] == self.itemsize and self.groups >= max(2, self.vector)

    def has_dense_planes(self):
        height, width = self.axes[2:]
        rows = width.source_size * self.itemsize, width.size * self.itemsize
        return width.strides[0] == width.strides[1] == self.itemsize and tuple(height.strides[:2]) == rows

    def row_bytes(self):
        """The most that a row of either activation spans."""
        width = self.axes[3]
        pixel = self.itemsize * (self.groups if self.has_dense_groups() else 1)
        return max((width.source_size - 1) * width.strides[0], (width.size - 1) * width.strides[1]) + pixel

    def box_of(self, positions, row_multiple=1):
        """The most even boxes of at most about `positions`. Each is a consecutive range in row-major order."""
        box = []
        for axis in reversed(self.axes):
            # Keep the phases of a transposed axis together, unless its stride is enormous.
            whole = axis.phases if axis.phases <= 16 or positions >= axis.phases else 1
            multiple = whole * (1 if box else row_multiple)
            size = axis.size
            if positions < size:
                size = min(size, round_up(ceil_div(size, ceil_div(size, max(multiple, positions // multiple * multiple))), multiple))
                if size > axis.phases and size < axis.size:
                    size = size // axis.phases * axis.phases
            box.append(size)
            positions = max(1, positions // axis.size)
        return box[::-1]

    def boxes(self, box):
        return prod([ceil_div(axis.size, size) for axis, size in zip(self.axes, box)])

    def entries(self, box, dense):
        """Positions in a box's window."""
        entries = 1
        for axis, size in zip(self.axes, box):
            count, length, _ = axis.strips(size, dense)
            entries *= count * length
        return entries


def window_layout(problem, box, order, groups, channels, skips, dense, overread):
    """A Window struct for a block of `groups` and `channels`."""
    size, vector = problem.itemsize, problem.vector
    pitch = {
        PLANAR: size,
        INTERLEAVED: spread(channels * size) if channels >= 256 else channels * size,
        UNITS: channels * vector * size,
        GROUPS: spread(channels * round_up(groups, vector) * size),
        IN_PLACE: 0,
    }[order]
    axes = []
    for axis, length, skip in reversed(list(zip(problem.axes, box, skips))):
        count, entries, spacing = (1, 0, 1) if order == IN_PLACE else axis.strips(length, dense)
        entry = axis.strides[0] if order == IN_PLACE else pitch
        axes.append({
            "size": axis.size, "source_size": axis.source_size, "taps": axis.taps, "stride": axis.stride,
            "dilation": axis.dilation, "padding": axis.padding, "transposed": axis.transposed, "phases": axis.phases,
            "tap_period": axis.phases // gcd(axis.phases, axis.dilation), "box": length, "boxes": ceil_div(axis.size, length),
            "strips": count, "length": entries, "spacing": spacing,
            "entry_bytes": entry, "step_bytes": entry * (axis.stride // spacing),
            "skips": skip, "reads_padding": axis.pads and not skip, "masks": axis.pads and not skip and order == IN_PLACE,
        })
        pitch *= entries
    for described in axes:
        described["strip_bytes"] = pitch
        pitch *= described["strips"]
    axes.reverse()

    if order == IN_PLACE:
        group, channel, total = blocked(problem.source_strides[4]), blocked(problem.source_strides[5]), 0
    elif order == PLANAR:
        plane = spread(round_up(pitch, 64 if pitch > 256 else size))
        group, channel, total = blocked(channels * plane), blocked(plane), groups * channels * plane
    elif order == INTERLEAVED:
        group, channel, total = blocked(pitch), blocked(size), groups * pitch
    elif order == UNITS:
        group, channel, total = blocked(pitch, vector, size), blocked(vector * size), ceil_div(groups, vector) * pitch
    else:
        group, channel, total = blocked(size), blocked(round_up(groups, vector) * size), pitch
    return {
        "axes": axes,
        "source_strides": problem.source_strides,
        "layout": [blocked(described["entry_bytes"]) for described in axes] + [group, channel],
        "bytes": total and total + vector * size,
        "overread": overread,
    }


def unit_stride(layout, group_lanes):
    """Bytes between the units of a group axis."""
    return layout["outer"] * group_lanes // layout["width"]


def panel_layout(problem, lanes, width, sizes, groups, outs, source_strides, biased):
    """The part of a Panels struct that describes the packing of a reduction over four axes of `sizes`."""
    size, vector = problem.itemsize, problem.vector
    out_lanes, group_lanes = lane_counts(problem, lanes)
    row = width * out_lanes * group_lanes * size
    layout, pitch = [], row
    for length in reversed(sizes):
        layout.insert(0, blocked(pitch))
        # Packing writes to all the taps of a channel at once.
        pitch = spread(pitch * length) if biased and len(layout) == 1 and pitch * length >= 2048 else pitch * length
    pitch += row * biased
    unit = pitch * ceil_div(outs, width * out_lanes)
    layout += [blocked(unit, group_lanes, size), blocked(pitch, width * out_lanes, vector * size if lanes == GROUP_LANES else size)]
    return {
        "lanes": lanes, "width": width, "group_lanes": group_lanes, "out_lanes": out_lanes,
        "source_strides": source_strides, "layout": layout, "header": row * biased,
        "bytes": unit * ceil_div(groups, group_lanes), "panel_unit": unit, "plane_stride": 0,
        "has_gaps": problem.outs % out_lanes or problem.groups % group_lanes,
    }


def panels_in_place(panels, as_planes):
    """Turns a Panels struct into one that reads its operand where it lies."""
    *positions, group, out = panels["source_strides"]
    layout = [blocked(stride) for stride in (*positions, group, out * panels["width"] * panels["out_lanes"])]
    panels.update(layout=layout, bytes=0, panel_unit=group * panels["group_lanes"], plane_stride=out * as_planes)


def lane_counts(problem, lanes):
    """Output channels and groups in one vector."""
    return problem.vector if lanes == CHANNEL_LANES else 1, problem.vector if lanes == GROUP_LANES else 1


def connect(panels, window, results, window_step, sweep, depth, slides, height, longest_run):
    """Completes a Panels struct with the strides of its other operand and of its results."""
    panels.update(
        window_unit=unit_stride(window["layout"][4], panels["group_lanes"]),
        out_unit=unit_stride(results[4], panels["group_lanes"]),
        out_column=results[5]["outer"] * panels["out_lanes"],
        window_step=window_step, sweep=max(1, sweep), depth=max(1, depth), slides=slides,
        height=height, longest_run=max(1, min(depth, longest_run)),
    )
    return panels

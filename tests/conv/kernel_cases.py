"""Random layers that reach each of the CPU's convolution kernels, and tunings under which they cross every edge."""

from cases import DTYPES, LAYOUTS, Layer, laid_out, pick
from convdrop._backend.cpu.planner import Lanes, running_family
from convdrop._core import geometry

LANES = {lanes.name.lower(): lanes for lanes in Lanes}
SIDES = 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 25, 33, 49, 64, 70


def geometry_of(layer):
    return geometry.forward("test", len(layer.size), layer.input_shape, layer.weight_shape, *layer.options.values())


def random_operands(layer, rng):
    shared = pick(rng, ["default", "channels_last", None])
    return [laid_out(array, shared or pick(rng, LAYOUTS), rng) for array in layer.operands(rng, pick(rng, DTYPES))]


def small_tuning(rng, lanes):
    """Caches so small that a quick case has many boxes, blocks and tasks."""
    names = "weight_block", "sums_block", "window", "largest_window", "large_weights"
    sizes = {f"{name}_bytes": pick(rng, [64, 1 << 10, 8 << 10, 128 << 10]) for name in names}
    return running_family()._replace(
        forced_lanes=lanes,
        cycles_per_worker=1,
        cycles_per_task=100,
        packed_task_cycles=100,
        skip_share=pick(rng, [0, 0, 2]),
        skip_work=0,
        direct_lane_share=0,
        cached_bytes=0,
        depthwise_cached_bytes=0,
        depthwise_staged_width=0,
        slow_l2=pick(rng, [False, True]),
        **sizes,
    )


def small_gemm_tuning(rng):
    """Blocks so small that a quick case has many, and several slabs."""
    return running_family()._replace(
        forced_gemm=True,
        cycles_per_worker=1,
        gemm_block_cycles=0,
        gemm_cached_bytes=0,
        gemm_right_bytes=pick(rng, [64, 4 << 10, 200 << 10]),
        gemm_sums_bytes=pick(rng, [64, 2 << 10, 200 << 10]),
        gemm_slab=pick(rng, [3, 16, 200, 768]),
        gemm_packed_left_slab=pick(rng, [5, 256]),
        gemm_packed_left_step_bytes=0,
        gemm_streamed_row_bytes=pick(rng, [0, 512]),
        gemm_strip_tiles=pick(rng, [1, 8]),
        gemm_shallow_depth=pick(rng, [0, 8]),
        gemm_scatter_cycles=pick(rng, [-10, 6, 100]),
    )


def pointwise_layer(rng):
    """A linear layer or a plane. Some have the positions for a merge of up to eight chunks."""
    positions = pick(rng, [*SIDES, 512, 513, 1024, 1600, 3100, 4096])
    sides = SIDES if positions < 512 else SIDES[:10]
    batch, size = pick(rng, [(positions, 1), (1, positions), (pick(rng, [2, 3]), min(positions, 70))])
    return Layer.of(batch, pick(rng, sides), pick(rng, sides), (size,), 1, groups=pick(rng, [1, 1, 3]))


def depthwise_3x3_layer(rng):
    size = (
        pick(rng, [1, 2, 3, 4, 7, 14, 61]),
        pick(rng, [1, 2, 3, 4, 7, 8, 9, 10, 16, 17, 18, 31, 32, 33, 34, 56, 63, 64, 65, 70]),
    )
    usual = pick(rng, [1, 1, 0])
    padding = tuple(1 if length < 3 else pick(rng, [usual] * 5 + [1 - usual]) for length in size)
    batch, groups = pick(rng, [1, 3]), pick(rng, [1, 2, 5, 16, 16, 21, 48])
    return Layer.of(batch, 1, 1, size, 3, pick(rng, [1, 2]), padding, groups=groups)


def short_reduction_layer(rng):
    """Many outputs from each of up to 13 products, forward or in the input gradient."""
    kernel = pick(rng, [(1, 1), (1, 1), (1, 2), (3, 1), (2, 2), (1, 5), (2, 3), (3, 3), (1, 11)])
    few, many = int(rng.integers(1, 13 // (kernel[0] * kernel[1]) + 1)), pick(rng, [16, 17, 32, 33, 48, 80, 330])
    size, padding = (int(rng.integers(3, 8)), int(rng.integers(11, 40))), (pick(rng, [0, 1]), pick(rng, [0, 1, 2]))
    channels = pick(rng, [(few, many), (few, many), (many, few)])
    return Layer.of(pick(rng, [1, 3]), *channels, size, kernel, pick(rng, [1, 1, 2]), padding, groups=pick(rng, [1, 2]))


def direct_layer(rng):
    """A square kernel at stride 1, with few outputs in each group: forward, in the input gradient, or in both."""
    kernel, few, many = pick(rng, [3, 3, 5, 7]), int(rng.integers(1, 5)), pick(rng, [1, 2, 4, 9, 17])
    padding = [pick(rng, [kernel // 2, int(rng.integers(kernel))]) for _ in range(2)]
    size = [pick(rng, [1, 2, 9, 60]), int(rng.integers(1, pick(rng, [20, 70])))]
    size = tuple(max(length, kernel - 2 * side) for length, side in zip(size, padding, strict=True))
    channels = pick(rng, [(few, many), (many, few), (1, 1)])
    return Layer.of(pick(rng, [1, 2]), *channels, size, kernel, 1, tuple(padding), groups=pick(rng, [1, 1, 3]))


def depthwise_nhwc_layer(rng):
    """Depthwise, or small square groups, with at least a vector of channels."""
    group, taps = pick(rng, [(1, 3), (1, 5), (1, 7), (2, 3), (4, 3), (8, 3)])
    kernel, dilation = (pick(rng, [taps, taps, 1, 2]), taps), (pick(rng, [1, 1, 2]), 1)
    padding = pick(rng, [kernel[0] // 2, 4]), pick(rng, [taps // 2, int(rng.integers(taps))])
    height, width = pick(rng, [1, 2, 9]), int(rng.integers(1, pick(rng, [16, 16, 40, 600])))
    size = max(height, (kernel[0] - 1) * dilation[0] + 1 - 2 * padding[0]), max(width, taps - 2 * padding[1])
    stride, groups = pick(rng, [(1, 1), (1, 1), (1, 1), (2, 2), (3, 1)]), pick(rng, [16, 16, 24, 48]) // group
    rank = pick(rng, [1, 2, 2])
    axes = [pair[-rank:] for pair in (size, kernel, stride, padding, dilation)]
    return Layer.of(pick(rng, [1, 3]), group, group, *axes, groups=groups)


def transposing_layer(rng):
    """Whole vectors of outputs, each with up to 16 weights."""
    kernel = pick(rng, [(1, 1), (1, 1), (1, 2), (3, 1), (2, 2), (1, 5), (3, 3), (1, 11), (4, 4)])
    channels, outs = int(rng.integers(1, 16 // (kernel[0] * kernel[1]) + 1)), pick(rng, [16, 16, 32, 80])
    size, padding = (int(rng.integers(4, 20)), int(rng.integers(11, 50))), (pick(rng, [0, 1]), pick(rng, [0, 1, 2]))
    return Layer.of(
        pick(rng, [1, 3]), channels, outs, size, kernel, pick(rng, [1, 1, 2]), padding, groups=pick(rng, [1, 2])
    )


def sparse_layer(rng):
    """A 1x1 kernel that reads every second column, of which the last may end its row."""
    size = pick(rng, [1, 3]), int(rng.integers(3, 40))
    return Layer.of(pick(rng, [1, 2]), pick(rng, [4, 9, 16, 35]), pick(rng, [16, 40]), size, 1, 2)


def oversized_layer(rng):
    """A kernel so much larger than its plane that some taps read only padding."""
    size, kernel = (int(rng.integers(1, 7)), int(rng.integers(1, 12))), (pick(rng, [1, 11, 15]), pick(rng, [13, 31]))
    stride, dilation = pick(rng, [1, 1, 2, 3]), pick(rng, [1, 1, 2])
    padding = tuple(taps // 2 * dilation for taps in kernel)
    groups, channels = pick(rng, [(1, 3), (16, 1), (2, 8)])
    return Layer.of(pick(rng, [1, 3]), channels, channels, size, kernel, stride, padding, dilation, groups=groups)


# Each kind's layers, and the layout in which they reach their kernel.
SPECIAL = {
    "direct": (direct_layer, "default"),
    "staged": (direct_layer, "channels_last"),
    "depthwise_nhwc": (depthwise_nhwc_layer, "channels_last"),
    "rings": (depthwise_nhwc_layer, "default"),
    "transposing": (transposing_layer, "default"),
    "sparse": (sparse_layer, "default"),
    "oversized": (oversized_layer, "default"),
}

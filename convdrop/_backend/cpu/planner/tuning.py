"""Every number that was fitted to measurements, in one table for each processor family.

What a kernel can and cannot do is not here: that is in its strategy's `fits`. Costs are rough cycles on a core with
two FMA units, and only have to rank the strategies. A *depth* is the length of a reduction, and *work* counts
multiply-adds.
"""

from enum import IntEnum
from typing import NamedTuple

from convdrop._native import igemm, runtime

KIB, MIB = 1 << 10, 1 << 20


class Lanes(IntEnum):
    """What the lanes of the micro-kernel's vectors span. They never span one sum."""

    CHANNELS = igemm.CHANNEL_LANES  # output channels
    POINTS = igemm.POINT_LANES  # rows of the im2col matrix, in a packed window
    GROUPS = igemm.GROUP_LANES
    MASKED = igemm.MASKED_LANES  # points in the source itself, with masks for the padding


# A dataclass with this many fields would take five times as long to import.
class Tuning(NamedTuple):
    """The defaults are the generic family's. Tests shrink the sizes, so that small operands cross every edge."""

    family: str = "generic"
    forced_lanes: Lanes | None = None  # for tests: the micro-kernel takes these lanes, whatever they cost
    slow_l2: bool = False  # L2 cannot feed wide vectors from rows that lie apart

    # Cache blocks.
    weight_block_bytes: int = 160 * KIB  # of packed weights
    sums_block_bytes: int = 160 * KIB  # of the weights' gradient
    window_bytes: int = 160 * KIB
    weight_sharing_window_bytes: int = 480 * KIB  # the most that a window grows to save passes over the weights
    largest_window_bytes: int = 1536 * KIB
    overlap_share: float = 0.1  # where packing the overlap of the windows would take this share of the time,
    overlapping_window_bytes: int = 400 * KIB  # they grow to this
    large_weights_bytes: int = 1 * MIB  # beyond this, one box for all positions is worth trying
    single_box_bytes: int = 3 * MIB  # the most that such a box may take
    spread_window_channels: int = 256  # from here, the pitch of a channels-last window avoids aliasing
    aligned_plane_bytes: int = 256  # a window's planes start on cache lines if they are larger than this
    spread_panel_bytes: int = 2 * KIB  # from here, the pitch between a panel's taps avoids aliasing
    most_phases_together: int = 16  # a box holds all the phases of a transposed axis with up to this many
    least_uneven_phases: int = 4  # that are worth taking as channels, if some have more taps than others
    streamed_rows: int = 4  # a block of groups leaves space for this many channels-last rows,
    streamed_positions: int = 256  # or for this many positions if that is less

    # Threads.
    cycles_per_worker: int = 10_000  # the least that pays for waking one
    cycles_per_task: int = 100_000
    most_tasks_per_worker: int = 16
    balanced_tasks_per_worker: int = 4  # enough for the workers to finish together
    # With more threads than this, each gets few tasks, so blocks are cut down until the last round is nearly full.
    # The numbers for that are estimates: no such machine has been timed.
    few_threads: int = 4
    task_cycles: int = 2000  # to start a task on a cold cache
    evening_gain: float = 1.05  # the least for which a block gives up its size
    box_divisors: tuple[float, ...] = (1, 1.15, 1.33, 1.6, 2, 3, 4, 8, 16)
    channel_divisors: tuple[float, ...] = (1, 1.33, 2, 3, 4)
    depthwise_worker_outputs: int = 4096
    least_nhwc_task_width: int = 7

    # One step of a register tile.
    fmas_per_cycle: int = 2
    loads_per_cycle: int = 2
    fma_latency: int = 4
    latency_slack: float = 0.7  # a tile over points with just enough sums never makes up for a late load
    point_vector_loads: float = 1.4  # a vector of points is unaligned, and counts as this many loads
    loads_per_stall: int = 40  # even loads that keep up lose a cycle this often
    streamed_vectors_per_stall: int = 8  # likewise the vectors that come from L2
    group_streaming: int = 3  # with several channels in each lane's group, both operands stream, this much slower
    odd_width_penalty: float = 1.02  # panels of whole cache lines pack and stream best
    few_registers_height: int = 6  # the most points in a tile of width 2, on a machine that has few registers
    pointer_registers: int = 7  # each point of a tile takes one

    # Packing and unpacking, in cycles for each element or for each byte.
    long_run: int = 8  # a run of this many dense elements is copied in vectors,
    short_run: int = 4  # and one of this many in parts of vectors
    copy_byte_cycles: float = 0.05
    short_row_byte_cycles: float = 0.08  # for rows of less than two vectors
    short_copy_cycles: float = 0.5
    scalar_copy_cycles: float = 1.0
    every_second_cycles: float = 0.6  # to copy every second element of a row
    transpose_byte_cycles: float = 0.11
    wide_transpose_byte_cycles: float = 0.08
    short_transpose_cycles: float = 0.7
    scalar_gather_cycles: float = 1.2

    # Skipping the taps that read padding. It splits a box into classes, so it has to save enough.
    skip_share: float = 0.025  # of an axis's taps
    crop_share: float = 0.2  # of an axis's taps, that read only padding
    skip_work: int = 4096  # at each position
    skip_weight_grad_taps: int = 8  # a weight gradient counts its work as if it had this many taps
    most_skipping_taps: int = 9  # on one axis; more would make too many classes
    fewer_skips_gain: float = 1.1  # the least for which an eager plan gives up skipping on its inner axes
    points_per_class: int = 12  # the least in a box, on average

    # Prefetching the next task's operands.
    cached_bytes: int = 10 * MIB  # activations up to this size are taken to be in L3, and not prefetched
    deep_reduction: int = 256  # from this depth, there is time to prefetch even from L3,
    deep_cached_divisor: int = 4  # so `cached_bytes` is divided by this
    prefetch_pace: float = 0.8  # the share of a task's steps over which its prefetches are spread
    spare_prefetch_pieces: int = 64  # for rows that end in mid-piece
    shortest_prefetch_run_bytes: int = 1024  # runs are cut to make time for prefetches, but no shorter than this
    hurried_depth: int = 32  # a tile over points has no time to prefetch below this depth,
    hurried_run_fmas: int = 64  # or with fewer vector FMAs than this in a run

    # The forward pass and the input gradient on the micro-kernel.
    store_cycles: int = 3  # for each vector of results
    staging_steps: int = 8  # staging a vector of points costs as much as this many steps of its reduction
    weight_pack_cycles: float = 0.4  # for each weight
    scalar_weight_pack_cycles: float = 0.8  # with lanes over points, whose panels are a few elements wide
    many_out_channels: int = 32  # from here, a task over points writes more than it reads
    store_bound_depth: int = 48  # a shorter reduction waits for its stores
    least_box_positions: int = 96
    least_box_vectors: int = 8  # of points, in a box that is cut down to leave space for prefetches
    group_box_growth: int = 4  # with lanes over groups nothing is read twice, so a box may outgrow the window
    short_out_channels: int = 16  # the least that pay for kernels/conv/short_reduction.h
    short_step_cycles: float = 0.55
    short_store_cycles: int = 1
    short_box_positions: int = 4096  # the output streams best in long rows
    short_sweep: int = 32  # panels that one tile of points visits
    masked_crowded_channels: int = 256  # more unpacked rows than this evict each other between two panels
    masked_crowded_penalty: float = 1.15
    masked_reread_penalty: float = 1.02
    mask_load_steps: int = 2  # what loading a tap's masks costs, in steps of a tile of width 1
    straddle_penalty: float = 1.0  # for wide vectors of points whose taps straddle cache lines,
    straddle_depth: int = 400  # from the depth at which a tile's share of the window outgrows L1
    tall_kernel_penalty: float = 1.06  # from that depth too, for points whose taps span rows, with few registers

    # Weights that are packed ahead of time.
    packed_discount: float = 0.85  # kernels/conv/packed.h prefetches the weights and finishes each tile in L1
    packed_task_cycles: int = 40_000
    packed_spread_bytes: int = 8 * KIB  # as `spread_panel_bytes`; shorter taps stay adjacent, so that their runs join
    class_cycles: int = 200  # to list a class's points and runs, and to start the kernel on it
    output_lead_steps: int = 128  # outputs and residuals are prefetched at least this many steps of a tile ahead

    # A depthwise layer and its neighbours, in strips.
    strip_bytes: int = 400 * KIB  # of the values between the layers
    least_strip_values: int = 16384  # of those, for each thread
    strip_extra_work: float = 2  # the most that may be repeated to keep one of them in the cache
    finish_work: int = 10  # what finishing and storing an output counts as

    # The weight gradient on the micro-kernel.
    sums_store_cycles: int = 6  # for each vector of sums
    point_lanes_penalty: float = 1.1  # its vectors lie a whole pixel apart
    adjacent_taps_stride: int = 4  # from here, a tile takes the taps of one channel, which share their cache lines
    joined_taps_channels: int = 256  # with fewer channels, a vector of points runs on from one tap into the next
    reused_channels: int = 32  # with a slow L2, packing pays from this many input channels,
    reused_pointwise_channels: int = 512  # but for a 1x1 kernel only if one side has this many
    unpacked_gradient_tiles: int = 4  # the most tiles of narrow vectors that read the gradient unpacked
    transposing_points: int = 16  # the most that kernels/conv/transposed.h takes
    aliasing_plane_bytes: int = 2 * KIB  # planes that lie a multiple of this apart evict each other as it reads them
    starved_sums_growth: float = 1.8  # of the block, where a channels-last 1x1 kernel waits for a slow L2
    out_channel_preference: float = 1.125  # over a block in which both operands cost the same to pack
    packed_out_channels: int = 64  # the most in a block, if only the gradient is packed
    planar_gradient_positions: int = 256  # a block of a planar gradient leaves space for runs of this many
    channel_block_multiple: int = 8
    most_box_chunks: int = 8
    merge_tree_bytes: int = 8 * MIB  # for each worker
    merge_trees_per_worker: int = 4
    unsplit_blocks_per_worker: int = 8  # with fewer, the positions are split among the workers too
    small_sums_bytes: int = 32 * KIB  # these merge for nothing, so they are split further,
    small_sums_chunks_per_worker: int = 16  # if there are this many chunks

    # Plain matrix products. Cycles are for each element.
    forced_gemm: bool | None = None  # for tests: whether it takes all that it can, or nothing
    gemm_least_plane: int = 96  # the positions of each of several samples; shorter ones are better joined by igemm
    gemm_least_sums: int = 4096  # for each thread, in a weight gradient of several chunks, which igemm can share out,
    gemm_least_columns: int = 128  # or else this many columns
    gemm_right_bytes: int = 200 * KIB  # of a packed slab of the right factor
    gemm_most_columns: int = 2048
    gemm_sums_bytes: int = 512 * KIB  # of a block that has several slabs
    gemm_slab: int = 768  # steps, whose tile of the left factor stays in L1
    gemm_packed_left_slab: int = 256  # a wider block packs the left factor less often; halved with several chunks
    gemm_streamed_row_bytes: int = 512  # a right factor that is read in place, with rows at least this far apart,
    gemm_streamed_slab: int = 8  # is read along this many of them at a time
    gemm_shallow_depth: int = 8  # up to this, a tile waits for its stores
    gemm_unpacked_rows: int = 6  # the most that read the right factor in place
    gemm_packed_left_step_bytes: int = 64  # a left factor with dense rows is packed if its steps lie this far apart
    gemm_strip_tiles: int = 8  # of such a factor that are prefetched at a time, so that they fill whole cache lines
    gemm_cached_bytes: int = 128 * KIB  # smaller factors are not prefetched
    gemm_copy_cycles: float = 0.3
    gemm_transpose_cycles: float = 0.4
    gemm_left_pack_cycles: float = 0.3
    gemm_left_read_cycles: float = 0.1
    gemm_deep_read_penalty: float = 3  # the factors of a weight gradient with several chunks are too large for L2
    gemm_scatter_cycles: float = 6  # to store a result whose columns lie apart
    gemm_block_cycles: int = 500  # to start a block
    gemm_late_share: float = 0.05  # of a task, by which the last worker is expected to finish late

    # The depthwise kernels.
    depthwise_task_outputs: int = 16384
    depthwise_band_multiple: int = 4  # rows; kernels/conv/depthwise_3x3.h needs an even count
    depthwise_row_bytes: int = 2 * MIB  # the longest row, since each worker's scratch holds one
    depthwise_cached_bytes: int = 6 * MIB  # of outputs; with more, tiles of several pixels would wait for memory
    depthwise_staged_bytes: int = 256 * KIB  # the largest plane of an unpadded input gradient that is staged
    depthwise_staged_width: int = 48  # at stride 1, narrower planes are faster on the micro-kernel
    direct_task_work: int = 1 << 18  # for kernels/conv/depthwise_nhwc.h and kernels/conv/direct.h
    nhwc_task_width: int = 512  # a longer row is cut into pieces
    nhwc_weight_grad_channels: int = 512  # the most in a block
    ring_bytes: int = 3 * MIB  # the most for the transposed rows that one kernel position meets
    ring_strip_positions: int = 64  # transposed at a time
    ring_large_kernel_width: int = 32  # on wider rows of a kernel beyond 3 taps, the micro-kernel is faster

    # The direct kernel.
    direct_lane_share: float = 0.8  # that a narrow plane must fill
    direct_staged_channels: int = 8  # the least that pay for staging channels-last memory as planes
    direct_rows_per_overlap: int = 8  # the least in a band, for each row that the next band reads again
    direct_prefetch_bytes: int = 4 * KIB  # the least distance


def _with_large_l2(tuning: Tuning) -> Tuning:
    return tuning._replace(
        family=f"{tuning.family}-large-l2",
        weight_block_bytes=288 * KIB,
        window_bytes=320 * KIB,
        strip_bytes=800 * KIB,
    )


_LARGE_L2_BYTES = 1 * MIB
_GENERIC = Tuning()  # AMD, Arm and any other maker
_INTEL = Tuning(family="intel", slow_l2=True, masked_crowded_channels=64, straddle_penalty=1.12)
FAMILIES = {each.family: each for each in (_GENERIC, _with_large_l2(_GENERIC), _INTEL, _with_large_l2(_INTEL))}


def running_family() -> Tuning:
    maker = "intel" if runtime.IS_INTEL else "generic"
    return FAMILIES[f"{maker}-large-l2" if runtime.l2_bytes() >= _LARGE_L2_BYTES else maker]

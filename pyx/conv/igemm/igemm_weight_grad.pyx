"""The weight gradient: the same product as igemm.pyx, with taps and channels as points and positions as the reduction.

A task is a block of the weights and a range of chunks. It packs one box of positions at a time.
Boxes suit the cache and chunks are fixed by the contract, so a chain may resume across boxes.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native cimport conv_step
from convdrop._native.conv_step cimport Operands
from convdrop._native.copy_kernels cimport copy_kernels
from convdrop._native.depthwise_weight_grad cimport DepthwiseLayout, DepthwiseSums, add_depthwise_sums, start_depthwise_sums
from convdrop._native.igemm_kernels cimport Point, Run, kPointLanes
from convdrop._native.kernels cimport Kernels, kWeightGradChunk
from convdrop._native.memory cimport whole_lines
from convdrop._native.pairwise cimport Tree, merge_trees, next_slot, start_tree, push_chunk
from convdrop._native.panels cimport Panels, Tables, add_points, add_run, add_vectors, multiply_panels, pack_panels
from convdrop._native.prefetch cimport list_prefetches, clear_prefetches
from convdrop._native.runtime cimport kernels_for, run_tasks
from convdrop._native.strided cimport Blocked, kAxes, kChannel, kGroup, unpack
from convdrop._native.window cimport (
    Axis, Filling, OutputBox, Window, fill_window, first_step_from, locate_box, locate_source, tap_place,
)

# For the planner.
CHUNK, TREE_HEADER_BYTES = kWeightGradChunk, sizeof(Tree)


cdef struct Tiling:
    # The WeightGradTiling of the planner's igemm/weight_grad_call.py.
    Window window
    Panels panels  # the output gradient: four position axes, the group, the output channel
    int64_t groups, in_channels, out_channels, positions
    int64_t group_block, group_blocks, channel_block, channel_blocks, out_block, out_blocks, parts
    int64_t out_strides[kAxes]  # three kernel axes, the input channel, the group, the output channel
    Blocked results[kAxes]
    int64_t result_bytes, tree_bytes, max_points, max_runs
    int64_t window_bytes  # of the window, or of the rings that take its place
    int64_t max_pieces, steps  # what a box may prefetch, and over how many steps of a tile
    DepthwiseLayout depthwise
    bint skips
    bint taps_inside  # among the points; otherwise the channels are
    int workers


cdef struct Worker:
    Filling filling
    int64_t listed_channels  # of the points in the tables
    bint has_packed, met_nonfinite
    char* window
    char* panels
    Tables tables


cdef struct Job:
    const Kernels* kernels
    Tiling* tiling
    const char* source
    const char* gradient
    char* out
    char* worker_scratch
    int64_t worker_bytes
    char* slots
    Tree* trees


cdef struct SumsBlock:
    int64_t index
    const char* source
    const char* gradient
    char* out
    int64_t sizes[kAxes]  # in the order of out_strides


cdef struct Taps:
    # A class: on each axis that skips padding one tap, and on the others all of them.
    int64_t first[4]
    int64_t end[4]


cdef void locate_block(const Job* job, int64_t index, SumsBlock* block) noexcept nogil:
    cdef Tiling* tiling = job.tiling
    cdef int64_t out = index % tiling.out_blocks * tiling.out_block
    cdef int64_t channel = index // tiling.out_blocks % tiling.channel_blocks * tiling.channel_block
    cdef int64_t group = index // (tiling.out_blocks * tiling.channel_blocks) * tiling.group_block
    cdef int level
    block.index = index
    block.source = job.source + group * tiling.window.source_strides[kGroup] + channel * tiling.window.source_strides[kChannel]
    block.gradient = job.gradient + group * tiling.panels.source_strides[kGroup] + out * tiling.panels.source_strides[kChannel]
    block.out = job.out + channel * tiling.out_strides[3] + group * tiling.out_strides[kGroup] + out * tiling.out_strides[kChannel]
    for level in range(3):
        block.sizes[level] = tiling.window.axes[level + 1].taps
    block.sizes[3] = min(tiling.channel_block, tiling.in_channels - channel)
    block.sizes[kGroup] = min(tiling.group_block, tiling.groups - group)
    block.sizes[kChannel] = min(tiling.out_block, tiling.out_channels - out)


cdef int64_t find_box(const Window* window, int64_t position, int64_t* inside) noexcept nogil:
    """The box that holds a position, and the position's index in it. Each box is a consecutive range."""
    cdef const Axis* axis
    cdef int64_t index = 0, boxes = 1, volume = 1, coordinate
    cdef int level
    inside[0] = 0
    for level in range(3, -1, -1):
        axis = &window.axes[level]
        coordinate, position = position % axis.size, position // axis.size
        index += coordinate // axis.box * boxes
        inside[0] += coordinate % axis.box * volume
        boxes, volume = boxes * axis.boxes, volume * axis.size
    return index


cdef void list_points(const Job* job, const Taps* taps, int64_t channels, Tables* tables) noexcept nogil:
    cdef const Blocked* results = job.tiling.results
    cdef int64_t channel, channel_bytes = job.tiling.window.layout[kChannel].outer
    tables.point_count, tables.sliding_row = 0, taps.end[3] - taps.first[3]
    if job.tiling.taps_inside:
        for channel in range(channels):
            add_taps(job, taps, channel * channel_bytes, channel * results[3].outer, 1, tables)
    else:
        add_taps(job, taps, 0, 0, channels, tables)


cdef void add_taps(
    const Job* job, const Taps* taps, int64_t first_window, int64_t first_out, int64_t channels, Tables* tables
) noexcept nogil:
    cdef const Axis* axes = job.tiling.window.axes
    cdef const Blocked* results = job.tiling.results
    cdef int64_t d, h, w, window, out, channel_bytes = job.tiling.window.layout[kChannel].outer
    for d in range(taps.first[1], taps.end[1]):
        for h in range(taps.first[2], taps.end[2]):
            for w in range(taps.first[3], taps.end[3]):
                window = first_window + tap_place(&axes[1], d) + tap_place(&axes[2], h) + tap_place(&axes[3], w)
                out = first_out + d * results[0].outer + h * results[1].outer + w * results[2].outer
                if job.tiling.panels.lanes == kPointLanes:
                    add_vectors(job.kernels, tables, window, out, channels, False)
                else:
                    add_points(tables, window, channel_bytes, out, results[3].outer, channels)


cdef void list_runs(
    Tiling* tiling, const OutputBox* box, const Taps* taps, int64_t first, int64_t count, Tables* tables
) noexcept nogil:
    """The reduction over `count` positions of the box from `first`, less those that these taps read as padding."""
    cdef const Axis* axes = tiling.window.axes
    cdef const Blocked* layout = tiling.panels.layout
    cdef int64_t low[4]
    cdef int64_t high[4]
    cdef int64_t width = box.size[3], area = box.size[2] * width, end = first + count, plane = first // area
    cdef int64_t n = plane // box.size[1], d = plane % box.size[1], h = first % area // width, position, start, stop, window, panel
    cdef int level
    for level in range(1, 4):
        low[level], high[level] = 0, box.size[level]
        if axes[level].skips:
            low[level] = min(high[level], max(0, first_step_from(&axes[level], taps.first[level], 0) - box.start[level]))
            high[level] = min(high[level], first_step_from(&axes[level], taps.first[level], axes[level].source_size) - box.start[level])
    tables.run_count = 0
    while plane * area < end:
        h = max(h, low[2])
        position = plane * area + h * width
        stop = min(end, plane * area + high[2] * width) if low[1] <= d < high[1] else position
        window = n * axes[0].step_bytes + d * axes[1].step_bytes + h * axes[2].step_bytes
        panel = n * layout[0].outer + d * layout[1].outer + h * layout[2].outer
        while position < stop:
            start = max(low[3], first - position)
            count = min(high[3], end - position) - start
            if count > 0:
                add_run(&tiling.panels, tables, window + start * axes[3].step_bytes, panel + start * layout[3].outer, count, 0)
            position, window, panel = position + width, window + axes[2].step_bytes, panel + layout[2].outer
        plane, d, h = plane + 1, d + 1, 0
        if d == box.size[1]:
            n, d = n + 1, 0


cdef bint next_class(const Axis* axes, Taps* taps) noexcept nogil:
    cdef int level
    for level in range(3, 0, -1):
        if axes[level].skips:
            taps.first[level] = taps.end[level] % axes[level].taps
            taps.end[level] = taps.first[level] + 1
            if taps.first[level]:
                return True
    return False


cdef const char* locate_gradient(const Panels* panels, const SumsBlock* block, const OutputBox* box, int64_t* sizes) noexcept nogil:
    cdef const char* gradient = block.gradient
    cdef int level
    sizes[kGroup], sizes[kChannel] = block.sizes[kGroup], block.sizes[kChannel]
    for level in range(4):
        sizes[level] = box.size[level]
        gradient += box.start[level] * panels.source_strides[level]
    return gradient


cdef const char* pack_gradient(const Job* job, Worker* worker, const SumsBlock* block, const OutputBox* box) noexcept nogil:
    cdef const Panels* panels = &job.tiling.panels
    cdef int64_t sizes[kAxes]
    cdef const char* gradient = locate_gradient(panels, block, box, sizes)
    if not panels.bytes:
        return gradient
    pack_panels(job.kernels, panels, worker.panels, gradient, sizes, not worker.has_packed)
    worker.has_packed = True
    return worker.panels


cdef void list_next_box(Tiling* tiling, Worker* worker, const SumsBlock* block, int64_t index) noexcept nogil:
    cdef int64_t sizes[kAxes]
    cdef OutputBox box
    locate_box(&tiling.window, index, &box)
    cdef const char* start = locate_gradient(&tiling.panels, block, &box, sizes)
    list_prefetches(&worker.tables.ahead, tiling.max_pieces, start, tiling.panels.source_strides, sizes, tiling.steps)
    start, sizes[kChannel] = locate_source(&tiling.window, &box, block.source, sizes), block.sizes[3]
    list_prefetches(&worker.tables.ahead, tiling.max_pieces, start, tiling.window.source_strides, sizes, tiling.steps)


cdef inline Worker* worker_of(const Job* job, int index) noexcept nogil:
    return <Worker*>(job.worker_scratch + index * job.worker_bytes)


cdef bint first_channels_are_finite(const Job* job, const SumsBlock* block, const char* sums) noexcept nogil:
    """Whether the output's gradient is finite, by the sums of one input channel.

    An Inf or a NaN would have reached them: a plan only skips padding if each element of that gradient meets some tap.
    """
    cdef const Blocked* results = job.tiling.results
    cdef int64_t group, tap, row = block.sizes[kChannel] * job.kernels.itemsize
    for group in range(block.sizes[kGroup]):
        for tap in range(block.sizes[0] * block.sizes[1] * block.sizes[2]):
            if not copy_kernels(job.kernels).all_finite(sums + group * results[kGroup].outer + tap * results[2].outer, row):
                return False
    return True


cdef void write_block(void* shared, int64_t index, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Tiling* tiling = job.tiling
    cdef Tree* trees = &job.trees[index * tiling.parts if tiling.parts > 1 else worker]
    cdef SumsBlock block
    locate_block(job, index, &block)
    cdef const char* sums = merge_trees(trees, tiling.parts)
    if tiling.skips and not first_channels_are_finite(job, &block, sums):
        worker_of(job, worker).met_nonfinite = True
    unpack(job.kernels, sums, tiling.results, block.out, tiling.out_strides, block.sizes)


cdef inline int64_t part_start(Tiling* tiling, int64_t part) noexcept nogil:
    """The chunk edge nearest to an even share of the positions."""
    if part == tiling.parts:
        return tiling.positions
    return (tiling.positions * part // tiling.parts + kWeightGradChunk // 2) // kWeightGradChunk * kWeightGradChunk


cdef void multiply_classes(
    const Job* job, Worker* worker, const SumsBlock* block, const OutputBox* box, const char* window, const char* panels,
    char* sums, int64_t first, int64_t count, bint resume,
) noexcept nogil:
    """`count` positions of a box from `first`, all in one chunk."""
    cdef Tiling* tiling = job.tiling
    cdef Taps taps
    cdef int level
    for level in range(4):
        taps.first[level], taps.end[level] = 0, 1 if tiling.window.axes[level].skips else tiling.window.axes[level].taps
    while True:
        if tiling.skips or worker.listed_channels != block.sizes[3]:
            list_points(job, &taps, block.sizes[3], &worker.tables)
            worker.listed_channels = block.sizes[3]
        list_runs(tiling, box, &taps, first, count, &worker.tables)
        multiply_panels(
            job.kernels, &tiling.panels, &worker.tables, window, panels, sums, block.sizes[kGroup], block.sizes[kChannel], resume
        )
        if not next_class(tiling.window.axes, &taps):
            return


cdef DepthwiseSums depthwise_job(const Kernels* kernels, Tiling* tiling) noexcept nogil:
    cdef DepthwiseSums job
    job.kernels, job.depthwise, job.window = kernels, &tiling.depthwise, &tiling.window
    job.gradient_strides = tiling.panels.source_strides
    return job


cdef void sum_boxes(const Job* job, Worker* worker, const SumsBlock* block, Tree* tree, int64_t position, int64_t end) noexcept nogil:
    cdef Tiling* tiling = job.tiling
    cdef Window* shape = &tiling.window
    cdef int64_t box_index, box_end, first, count
    cdef const char* window
    cdef const char* panels
    cdef bint resume
    cdef OutputBox box
    cdef DepthwiseSums depthwise = depthwise_job(job.kernels, tiling)
    if tiling.depthwise.group:
        depthwise.source, depthwise.gradient, depthwise.planes.row.channels = block.source, block.gradient, block.sizes[kGroup]
        start_depthwise_sums(&depthwise, worker.window, &worker.tables.ahead if tiling.max_pieces else NULL)

    while position < end:
        box_index = find_box(shape, position, &first)
        locate_box(shape, box_index, &box)
        box_end = min(end, position - first + box.size[0] * box.size[1] * box.size[2] * box.size[3])
        window = fill_window(
            job.kernels, shape, &worker.filling, worker.window, block.source,
            &box, box_index, block.index // tiling.out_blocks, block.sizes[kGroup], block.sizes[3],
        )
        panels = pack_gradient(job, worker, block, &box)
        clear_prefetches(&worker.tables.ahead)
        if tiling.max_pieces and box_end < end:
            list_next_box(tiling, worker, block, box_index + 1)
        while position < box_end:
            count, resume = min(box_end - position, kWeightGradChunk - position % kWeightGradChunk), position % kWeightGradChunk != 0
            if tiling.depthwise.group:
                if not resume:
                    memset(next_slot(tree), 0, tiling.result_bytes)
                add_depthwise_sums(&depthwise, next_slot(tree), position, count)
            else:
                multiply_classes(job, worker, block, &box, window, panels, next_slot(tree), first, count, resume)
            position, first = position + count, first + count
            if position % kWeightGradChunk == 0 or position == end:
                push_chunk(tree, (position - 1) // kWeightGradChunk)


cdef void sum_part(void* shared, int64_t task, int index) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Tiling* tiling = job.tiling
    cdef Worker* worker = worker_of(job, index)
    cdef int64_t blocks = tiling.group_blocks * tiling.channel_blocks * tiling.out_blocks, part = task // blocks
    cdef int64_t owner = task % blocks * tiling.parts + part if tiling.parts > 1 else index
    cdef int64_t start = part_start(tiling, part), end = part_start(tiling, part + 1)
    cdef Tree* tree = &job.trees[owner]
    cdef SumsBlock block
    locate_block(job, task % blocks, &block)
    cdef char* slots = job.slots + owner * tiling.tree_bytes
    start_tree(tree, job.kernels, slots, tiling.result_bytes, tiling.result_bytes // job.kernels.itemsize)
    sum_boxes(job, worker, &block, tree, start, end)
    if tiling.parts == 1:
        write_block(job, block.index, index)


def bookkeeping_bytes(int64_t points, int64_t runs):
    """What a worker's scratch holds beside its window and panels."""
    return whole_lines(sizeof(Worker)) + whole_lines(points * sizeof(Point) + runs * sizeof(Run))


cdef class Runner(conv_step.Runner):
    """Runs a KernelCall of the planner's igemm/weight_grad.py or depthwise_weight_grad.py."""

    cdef Tiling tiling
    cdef const Kernels* kernels
    cdef int64_t blocks, owners, worker_bytes

    def __init__(self, call):
        self.tiling, self.kernels = call.tiling, kernels_for(call.problem.itemsize)
        self.blocks = self.tiling.group_blocks * self.tiling.channel_blocks * self.tiling.out_blocks
        self.owners = self.blocks * self.tiling.parts if self.tiling.parts > 1 else self.tiling.workers
        self.worker_bytes, self.scratch_bytes = call.scratch.per_worker, call.scratch.total

    cdef bint run(self, const Operands* operands, char* scratch) noexcept nogil:
        cdef Tiling* tiling = &self.tiling
        cdef char* slots = scratch + tiling.workers * self.worker_bytes
        cdef Job job = Job(
            self.kernels, tiling, operands.source, operands.weight, operands.out,
            scratch, self.worker_bytes, slots, <Tree*>(slots + self.owners * tiling.tree_bytes),
        )
        cdef Worker* worker
        cdef int index
        for index in range(tiling.workers):
            worker = worker_of(&job, index)
            worker.filling.box, worker.listed_channels, worker.has_packed, worker.met_nonfinite = -1, 0, False, False
            worker.window = <char*>worker + whole_lines(sizeof(Worker))
            worker.panels = worker.window + whole_lines(tiling.window_bytes)
            worker.tables.points = <Point*>(worker.panels + whole_lines(tiling.panels.bytes))
            worker.tables.runs = <Run*>(worker.tables.points + tiling.max_points)
        run_tasks(sum_part, &job, self.blocks * tiling.parts, tiling.workers)
        if tiling.parts > 1:
            run_tasks(write_block, &job, self.blocks, tiling.workers)
        for index in range(tiling.workers):
            if worker_of(&job, index).met_nonfinite:
                return False
        return True

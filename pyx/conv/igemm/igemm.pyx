"""Forward convolution and the input gradient. Both gather: each output is one chain over taps and channels.

A task is one box of outputs, for a block of groups and a block of output channels. It goes through the box
one class at a time: see spans.pyx.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy, memset

from convdrop._native cimport conv_step
from convdrop._native.conv_step cimport Operands
from convdrop._native.copy_kernels cimport copy_kernels
from convdrop._native.epilogue cimport Epilogue
from convdrop._native.finish cimport finish_box
from convdrop._native.igemm_kernels cimport (
    PackedProduct, Point, PrefetchStream, Run, igemm_kernels, kChannelLanes, kGroupLanes, kMaskedLanes, kMaxPackedWidth,
    kMaxWidePackedPoints, kPointLanes,
)
from convdrop._native.kernels cimport Kernels, LaneMask, ceil_div
from convdrop._native.memory cimport whole_lines
from convdrop._native.panels cimport Panels, Tables, add_points, add_run, add_vectors, multiply_panels, pack_panels
from convdrop._native.prefetch cimport kPieceBytes, list_prefetches, clear_prefetches
from convdrop._native.runtime cimport kernels_for, run_tasks
from convdrop._native.spans cimport TapSpan, add_masked_row, describe_span, next_class
from convdrop._native.strided cimport Blocked, kAxes, kChannel, kGroup, pack, unpack
from convdrop._native.window cimport Axis, Filling, OutputBox, Window, fill_window, locate_box, locate_source, tap_place

# For the planner.
CHANNEL_LANES, POINT_LANES, GROUP_LANES, MASKED_LANES = <int>kChannelLanes, <int>kPointLanes, <int>kGroupLanes, <int>kMaskedLanes
PREFETCH_PIECE_BYTES, POINT_BYTES, MASK_BYTES = kPieceBytes, sizeof(Point), sizeof(LaneMask)
MAX_PACKED_WIDTH, MAX_WIDE_PACKED_POINTS = kMaxPackedWidth, kMaxWidePackedPoints

cdef Epilogue bias_alone  # all zeros, so it has no stages


cdef enum:
    kCacheLine = 64


cdef struct Tiling:
    # The ConvTiling of the planner's igemm/forward_call.py.
    Window window
    Panels panels  # the weights: three kernel axes, the input channel, the group, the output channel
    int64_t groups, in_channels, out_channels
    int64_t boxes, group_block, group_blocks, out_block, out_blocks
    int64_t out_strides[kAxes]
    Blocked results[kAxes]  # of the staging area, or of the output if there is none
    int64_t staging_bytes, max_points, max_runs, max_masks
    int64_t max_pieces, steps  # what a task may prefetch, and over how many steps of a tile
    int64_t group_block_bytes, out_block_bytes, packed_bytes  # between the blocks' panels, and of them all, if they are shared
    int64_t slabs  # of a panel, if kernels/conv/packed.h runs it, or else 0
    int64_t most_streamed_bytes  # of a box's source, for that kernel to prefetch it
    int64_t lead_points  # how far ahead it prefetches outputs
    bint shares_panels, skips
    int workers


cdef struct Worker:
    Filling filling
    int64_t packed_block
    bint met_nonfinite
    char* window
    char* panels
    char* staging
    TapSpan listed[4]  # the class that the tables describe
    Tables tables


cdef struct Job:
    const Kernels* kernels
    Tiling* tiling
    const Operands* operands
    char* shared_panels
    char* worker_scratch
    int64_t worker_bytes


cdef struct BoxTask:
    int64_t box_index, block, group_block
    OutputBox box
    int64_t start[kAxes]
    int64_t sizes[kAxes]  # of its outputs
    const char* source
    char* out


cdef void list_points(const Job* job, const TapSpan* spans, Tables* tables) noexcept nogil:
    cdef const Axis* axes = job.tiling.window.axes
    cdef const Blocked* results = job.tiling.results
    cdef int64_t n, d, h, window, out
    cdef int64_t first_window = spans[0].window + spans[1].window + spans[2].window + spans[3].window
    cdef int64_t first_out = spans[0].out + spans[1].out + spans[2].out + spans[3].out
    tables.point_count, tables.sliding_row = 0, spans[3].count
    if job.tiling.max_masks:
        memset(tables.masks, 0, (1 + spans[1].taps * spans[2].taps * spans[3].taps) * job.tiling.max_points * sizeof(LaneMask))
    for n in range(spans[0].count):
        for d in range(spans[1].count):
            for h in range(spans[2].count):
                window = first_window + n * axes[0].step_bytes + d * axes[1].step_bytes + h * axes[2].step_bytes
                out = first_out + n * results[0].outer + d * results[1].outer + h * results[2].outer
                if job.tiling.panels.lanes == kMaskedLanes:
                    add_masked_row(job.kernels, axes, spans, tables, job.tiling.max_points, d, h, Point(window, out))
                elif job.tiling.panels.lanes == kPointLanes:
                    add_vectors(job.kernels, tables, window, out, spans[3].count, not job.tiling.staging_bytes)
                else:
                    add_points(tables, window, axes[3].step_bytes, out, results[3].outer, spans[3].count)


cdef void list_runs(Tiling* tiling, const TapSpan* spans, Tables* tables, int level, int64_t window, int64_t panel) noexcept nogil:
    cdef const Axis* axis = &tiling.window.axes[level]
    cdef int64_t index, tap, masks, tap_bytes = tiling.panels.layout[level - 1].outer
    for index in range(spans[level].taps):
        tap = spans[level].first_tap + index * axis.tap_period
        if level == 3:
            masks = tables.runs[tables.run_count - 1].masks if tables.run_count else 0
            masks += tiling.max_points if tiling.max_masks else 0
            add_run(&tiling.panels, tables, window + tap_place(axis, tap), panel + tap * tap_bytes, tiling.in_channels, masks)
        else:
            list_runs(tiling, spans, tables, level + 1, window + tap_place(axis, tap), panel + tap * tap_bytes)


cdef inline int64_t locate_block(Tiling* tiling, int64_t block, const int64_t* strides, int64_t* sizes) noexcept nogil:
    """Sets the block's groups and output channels in `sizes`, and returns its offset under `strides`."""
    cdef int64_t group = block // tiling.out_blocks * tiling.group_block, out = block % tiling.out_blocks * tiling.out_block
    sizes[kGroup] = min(tiling.group_block, tiling.groups - group)
    sizes[kChannel] = min(tiling.out_block, tiling.out_channels - out)
    return group * strides[kGroup] + out * strides[kChannel]


cdef inline const char* locate_weights(const Job* job, int64_t block, int64_t* sizes) noexcept nogil:
    """The start and the six `sizes` of a block of the unpacked weights."""
    cdef Tiling* tiling = job.tiling
    cdef int level
    for level in range(3):
        sizes[level] = tiling.window.axes[level + 1].taps
    sizes[3] = tiling.in_channels
    return job.operands.weight + locate_block(tiling, block, tiling.panels.source_strides, sizes)


cdef void pack_block(const Job* job, int64_t block, char* packed, bint clear) noexcept nogil:
    cdef Tiling* tiling = job.tiling
    cdef const Panels* panels = &tiling.panels
    cdef int64_t sizes[kAxes]
    cdef int64_t strides[kAxes]
    cdef int level
    cdef const char* weight = locate_weights(job, block, sizes)
    pack_panels(job.kernels, panels, packed, weight, sizes, clear)
    for level in range(4):
        sizes[level], strides[level] = 1, 0
    strides[kGroup], strides[kChannel] = tiling.out_channels * job.operands.bias_stride, job.operands.bias_stride
    pack(job.kernels, packed, panels.layout, job.operands.bias + locate_block(tiling, block, strides, sizes), strides, sizes)


cdef void pack_and_check(const Job* job, Worker* worker, int64_t block, char* packed) noexcept nogil:
    pack_block(job, block, packed, worker.packed_block < 0 or job.tiling.shares_panels)
    if job.tiling.skips and not copy_kernels(job.kernels).all_finite(packed, job.tiling.panels.bytes):
        worker.met_nonfinite = True


cdef inline Worker* worker_of(const Job* job, int index) noexcept nogil:
    return <Worker*>(job.worker_scratch + index * job.worker_bytes)


cdef inline char* shared_panels_of(const Job* job, int64_t block) noexcept nogil:
    cdef const Tiling* tiling = job.tiling
    cdef int64_t group_block = block // tiling.out_blocks, out_block = block % tiling.out_blocks
    return job.shared_panels + group_block * tiling.group_block_bytes + out_block * tiling.out_block_bytes


cdef void pack_block_ahead_of_time(void* shared, int64_t block, int index) noexcept nogil:
    pack_block(<Job*>shared, block, shared_panels_of(<Job*>shared, block), False)


cdef void unpack_block(void* shared, int64_t block, int index) noexcept nogil:
    cdef const Job* job = <Job*>shared
    cdef const Panels* panels = &job.tiling.panels
    cdef int64_t sizes[kAxes]
    cdef char* weight = <char*>locate_weights(job, block, sizes)
    unpack(job.kernels, shared_panels_of(job, block) + panels.header, panels.layout, weight, panels.source_strides, sizes)


cdef void pack_shared_block(void* shared, int64_t block, int index) noexcept nogil:
    cdef Job* job = <Job*>shared
    pack_and_check(job, worker_of(job, index), block, shared_panels_of(job, block))


cdef void locate_task(const Job* job, int64_t index, BoxTask* task) noexcept nogil:
    cdef Tiling* tiling = job.tiling
    cdef int64_t blocks = tiling.group_blocks * tiling.out_blocks
    cdef int level
    task.box_index, task.block = index // blocks, index % blocks
    task.group_block = task.block // tiling.out_blocks
    task.source = job.operands.source + task.group_block * tiling.group_block * tiling.window.source_strides[kGroup]
    task.out = job.operands.out + locate_block(tiling, task.block, tiling.out_strides, task.sizes)
    locate_box(&tiling.window, task.box_index, &task.box)
    for level in range(4):
        task.out += task.box.start[level] * tiling.out_strides[level]
        task.start[level], task.sizes[level] = task.box.start[level], task.box.size[level]
    task.start[kGroup], task.start[kChannel] = task.group_block * tiling.group_block, task.block % tiling.out_blocks * tiling.out_block


cdef void list_next_task(const Job* job, Worker* worker, int64_t index, const BoxTask* task) noexcept nogil:
    """Lists what this worker will probably read and write after the arithmetic of this task."""
    cdef Tiling* tiling = job.tiling
    cdef BoxTask coming
    cdef int64_t sizes[kAxes]
    cdef const char* source
    clear_prefetches(&worker.tables.ahead)
    if not tiling.max_pieces or index + 1 == tiling.boxes * tiling.group_blocks * tiling.out_blocks:
        return
    locate_task(job, index + 1, &coming)
    if coming.box_index != task.box_index or coming.group_block != task.group_block:
        source = locate_source(&tiling.window, &coming.box, coming.source, sizes)
        sizes[kGroup], sizes[kChannel] = coming.sizes[kGroup], tiling.in_channels
        list_prefetches(&worker.tables.ahead, tiling.max_pieces, source, tiling.window.source_strides, sizes, tiling.steps)
    if not tiling.staging_bytes:
        task = &coming
    list_prefetches(&worker.tables.ahead, tiling.max_pieces, task.out, tiling.out_strides, task.sizes, tiling.steps)


cdef inline void first_class(Tiling* tiling, const BoxTask* task, TapSpan* spans) noexcept nogil:
    cdef int level
    for level in range(4):
        spans[level].phase = spans[level].step = 0
        describe_span(&tiling.window.axes[level], &tiling.results[level], task.start[level], task.sizes[level], &spans[level])


cdef inline void list_class(const Job* job, Worker* worker, const TapSpan* spans) noexcept nogil:
    # Most boxes are one class, and the same as the last.
    if memcmp(spans, worker.listed, sizeof(worker.listed)):
        memcpy(worker.listed, spans, sizeof(worker.listed))
        list_points(job, spans, &worker.tables)
        worker.tables.run_count = 0
        list_runs(job.tiling, spans, &worker.tables, 1, 0, job.tiling.panels.header)


cdef void multiply_box(const Job* job, Worker* worker, const BoxTask* task, const char* window, const char* panels) noexcept nogil:
    cdef Tiling* tiling = job.tiling
    cdef char* out = worker.staging if tiling.staging_bytes else task.out
    cdef TapSpan spans[4]
    first_class(tiling, task, spans)
    while True:
        list_class(job, worker, spans)
        multiply_panels(
            job.kernels, &tiling.panels, &worker.tables, window, panels, out, task.sizes[kGroup], task.sizes[kChannel], False
        )
        if not next_class(tiling.window.axes, tiling.results, &task.box, spans):
            break
    if tiling.staging_bytes:
        unpack(job.kernels, worker.staging, tiling.results, task.out, tiling.out_strides, task.sizes)


cdef inline PrefetchStream stream_of(
    const Tiling* tiling, const char* start, int64_t size, int64_t ranges, int64_t stride
) noexcept nogil:
    """Paced to end before the slab does, but at no more than a cache line for each step."""
    cdef int64_t rate = min(<int64_t>kCacheLine, ceil_div(ranges * size * tiling.slabs, tiling.steps))
    return PrefetchStream(start, start + size, rate, ranges - 1, size, stride)


cdef PrefetchStream stream_of_source(Tiling* tiling, const BoxTask* task) noexcept nogil:
    """One range for each index of its outermost axis, or one in all if they touch. Empty if they hold too much to stay cached."""
    cdef int64_t sizes[kAxes]
    cdef const int64_t* strides = tiling.window.source_strides
    cdef const char* source = locate_source(&tiling.window, &task.box, task.source, sizes)
    cdef int level, outermost = 0
    cdef int64_t size = 1, ranges
    sizes[kGroup], sizes[kChannel] = task.sizes[kGroup], tiling.in_channels
    for level in range(kAxes):
        if sizes[level] > 1 and (sizes[outermost] <= 1 or strides[level] > strides[outermost]):
            outermost = level
        size += (sizes[level] - 1) * strides[level]
    ranges = sizes[outermost]
    if strides[outermost] > size - (ranges - 1) * strides[outermost] + kCacheLine:
        size -= (ranges - 1) * strides[outermost]
    else:
        ranges = 1
    if min(size, ranges) <= 0 or size * ranges > tiling.most_streamed_bytes:
        return stream_of(tiling, source, 0, 1, 0)
    return stream_of(tiling, source, size, ranges, strides[outermost])


cdef void multiply_slabs(
    const Job* job, Worker* worker, const BoxTask* task, PackedProduct* product, PrefetchStream* for_next_task
) noexcept nogil:
    """The block is part of one group, and a single panel if that has several slabs."""
    cdef Tiling* tiling = job.tiling
    cdef const Tables* tables = &worker.tables
    cdef int64_t slab, slab_bytes = ceil_div(tiling.panels.bytes, tiling.slabs)
    cdef TapSpan spans[4]
    cdef PrefetchStream next_slab
    for slab in range(tiling.slabs):
        product.resume = slab > 0
        if slab + 1 < tiling.slabs:
            next_slab = stream_of(tiling, product.panel + (slab + 1) * slab_bytes, slab_bytes, 1, 0)
            product.stream = &next_slab
            product.epilogue = NULL
        else:
            product.stream, product.epilogue = for_next_task, &bias_alone
            if job.operands.finish != NULL:
                product.epilogue = &job.operands.finish.epilogue
        first_class(tiling, task, spans)
        while True:
            list_class(job, worker, spans)
            # A run belongs to the slab in which it starts.
            product.runs, product.run_count, product.point_count = tables.runs, tables.run_count, tables.point_count
            while product.run_count and product.runs.panel < slab * slab_bytes:
                product.runs, product.run_count = product.runs + 1, product.run_count - 1
            while product.run_count and product.runs[product.run_count - 1].panel >= (slab + 1) * slab_bytes:
                product.run_count -= 1
            if product.run_count or slab == 0 or product.epilogue != NULL:
                igemm_kernels(job.kernels).multiply_packed(product)
            if not next_class(tiling.window.axes, tiling.results, &task.box, spans):
                break


cdef void multiply_packed_box(const Job* job, Worker* worker, int64_t index, const BoxTask* task, const char* window) noexcept nogil:
    """On kernels/conv/packed.h. It prefetches the next task's first slab of weights, or its source if the weights are the same."""
    cdef Tiling* tiling = job.tiling
    cdef const Panels* panels = &tiling.panels
    cdef int64_t blocks = tiling.group_blocks * tiling.out_blocks
    cdef PrefetchStream stream = stream_of(tiling, window, 0, 1, 0)
    cdef BoxTask coming
    cdef PackedProduct product
    product.window, product.panel, product.out = window, shared_panels_of(job, task.block), task.out
    product.first_channel = task.start[kGroup] * tiling.out_channels + task.start[kChannel]
    product.panel_step, product.next_panel, product.height = panels.header, panels.layout[kChannel].outer, panels.height
    product.points, product.channels, product.lead, product.next_out = worker.tables.points, task.sizes[kChannel], tiling.lead_points, 0
    if index + 1 < tiling.boxes * blocks:
        locate_task(job, index + 1, &coming)
        product.next_out = coming.out - task.out
        if blocks * tiling.slabs > 1:
            stream = stream_of(tiling, shared_panels_of(job, coming.block), ceil_div(panels.bytes, tiling.slabs), 1, 0)
        else:
            stream = stream_of_source(tiling, &coming)
    multiply_slabs(job, worker, task, &product, &stream)


cdef void convolve_box(void* shared, int64_t index, int worker_index) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Tiling* tiling = job.tiling
    cdef Worker* worker = worker_of(job, worker_index)
    cdef BoxTask task
    locate_task(job, index, &task)
    cdef const char* window = fill_window(
        job.kernels, &tiling.window, &worker.filling, worker.window, task.source,
        &task.box, task.box_index, task.group_block, task.sizes[kGroup], tiling.in_channels,
    )
    if tiling.slabs:
        multiply_packed_box(job, worker, index, &task, window)
    else:
        if not tiling.shares_panels and worker.packed_block != task.block:
            pack_and_check(job, worker, task.block, worker.panels)
            worker.packed_block = task.block
        list_next_task(job, worker, index, &task)
        multiply_box(job, worker, &task, window, shared_panels_of(job, task.block) if tiling.shares_panels else worker.panels)
    finish_box(job.operands.finish, task.start, task.sizes, tiling.slabs > 0)


def bookkeeping_bytes(int64_t points, int64_t runs, int64_t masks):
    """What a worker's scratch holds beside its window, staging area and panels."""
    return whole_lines(sizeof(Worker)) + whole_lines(points * sizeof(Point) + runs * sizeof(Run) + masks * sizeof(LaneMask))


cdef class Runner(conv_step.Runner):
    """Runs a KernelCall of the planner's igemm/forward.py or igemm/packed.py."""

    cdef Tiling tiling
    cdef const Kernels* kernels
    cdef int64_t shared_bytes, worker_bytes

    def __init__(self, call):
        self.tiling, self.kernels = call.tiling, kernels_for(call.problem.itemsize)
        self.shared_bytes, self.worker_bytes, self.scratch_bytes = call.scratch.shared, call.scratch.per_worker, call.scratch.total
        self.packed_bytes = self.tiling.packed_bytes

    cdef void pack_weights(self, const Operands* operands, char* packed) noexcept nogil:
        cdef Job job = Job(self.kernels, &self.tiling, operands, packed, NULL, 0)
        run_tasks(pack_block_ahead_of_time, &job, self.tiling.group_blocks * self.tiling.out_blocks, self.tiling.workers)

    def unpack_from(self, size_t packed, size_t weight):
        cdef Operands operands = Operands(NULL, NULL, <const char*>weight, NULL, 0, False, NULL)
        cdef Job job = Job(self.kernels, &self.tiling, &operands, <char*>packed, NULL, 0)
        with nogil:
            run_tasks(unpack_block, &job, self.tiling.group_blocks * self.tiling.out_blocks, self.tiling.workers)

    cdef bint run(self, const Operands* operands, char* scratch) noexcept nogil:
        cdef Tiling* tiling = &self.tiling
        cdef char* panels = <char*>operands.weight if operands.is_packed else scratch
        cdef Job job = Job(self.kernels, tiling, operands, panels, scratch + self.shared_bytes, self.worker_bytes)
        cdef Worker* worker
        cdef int index
        for index in range(tiling.workers):
            worker = worker_of(&job, index)
            worker.filling.box, worker.packed_block, worker.met_nonfinite = -1, -1, False
            worker.listed[0].count = 0
            worker.window = <char*>worker + whole_lines(sizeof(Worker))
            worker.staging = worker.window + whole_lines(tiling.window.bytes)
            worker.panels = worker.staging + whole_lines(tiling.staging_bytes)
            worker.tables.points = <Point*>(worker.panels + whole_lines((not tiling.shares_panels) * tiling.panels.bytes))
            worker.tables.runs = <Run*>(worker.tables.points + tiling.max_points)
            worker.tables.masks = <LaneMask*>(worker.tables.runs + tiling.max_runs)
        if tiling.shares_panels and not operands.is_packed:
            run_tasks(pack_shared_block, &job, tiling.group_blocks * tiling.out_blocks, tiling.workers)
        run_tasks(convolve_box, &job, tiling.boxes * tiling.group_blocks * tiling.out_blocks, tiling.workers)
        for index in range(tiling.workers):
            if worker_of(&job, index).met_nonfinite:
                return False
        return True

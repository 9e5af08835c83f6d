"""Forward convolution and the input gradient. Both gather: each output is one chain over taps and channels.

A task is one box of outputs, for a block of groups and a block of output channels. It goes through the box
one class at a time: see spans.pyx.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy, memset

from convdrop._native.copy_kernels cimport copy_kernels
from convdrop._native.igemm_kernels cimport Point, Run, kChannelLanes, kGroupLanes, kMaskedLanes, kPointLanes
from convdrop._native.kernels cimport Kernels, LaneMask, bias_at
from convdrop._native.memory cimport Buffer, allocate, whole_lines
from convdrop._native.panels cimport Panels, Tables, add_points, add_run, add_vectors, multiply_panels, pack_panels
from convdrop._native.prefetch cimport kPieceBytes, look_at, start_looking
from convdrop._native.runtime cimport kernels_for, run_tasks
from convdrop._native.spans cimport TapSpan, add_masked_row, describe_span, next_class
from convdrop._native.strided cimport Blocked, kAxes, kChannel, kGroup, pack, unpack
from convdrop._native.window cimport Axis, Filling, OutputBox, Window, fill_window, locate_box, locate_source, tap_place

# For the planner.
CHANNEL_LANES, POINT_LANES, GROUP_LANES, MASKED_LANES = <int>kChannelLanes, <int>kPointLanes, <int>kGroupLanes, <int>kMaskedLanes
PREFETCH_PIECE_BYTES, POINT_BYTES, MASK_BYTES = kPieceBytes, sizeof(Point), sizeof(LaneMask)


cdef struct Tiling:
    # The ConvTiling of the planner's igemm.py.
    Window window
    Panels panels  # the weights: three kernel axes, the input channel, the group, the output channel
    int64_t groups, in_channels, out_channels
    int64_t boxes, group_block, group_blocks, out_block, out_blocks
    int64_t out_strides[kAxes]
    Blocked results[kAxes]  # of the staging area, or of the output if there is none
    int64_t staging_bytes, max_points, max_runs, max_masks
    int64_t max_pieces, steps  # what a task may prefetch, and over how many steps of a tile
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
    const char* source
    const char* weight
    const char* bias
    int64_t bias_stride
    char* out
    char* shared_panels
    char* worker_scratch
    int64_t worker_bytes


cdef struct Task:
    int64_t box_index, block, group_block
    OutputBox box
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


cdef void pack_weights(const Job* job, Worker* worker, int64_t block, char* room) noexcept nogil:
    cdef Tiling* tiling = job.tiling
    cdef const Panels* panels = &tiling.panels
    cdef int64_t sizes[kAxes]
    cdef int64_t strides[kAxes]
    cdef int level
    cdef const char* weight = job.weight + locate_block(tiling, block, panels.source_strides, sizes)
    for level in range(3):
        sizes[level] = tiling.window.axes[level + 1].taps
    sizes[3] = tiling.in_channels
    pack_panels(job.kernels, panels, room, weight, sizes, worker.packed_block < 0 or tiling.shares_panels)
    for level in range(4):
        sizes[level], strides[level] = 1, 0
    strides[kGroup], strides[kChannel] = tiling.out_channels * job.bias_stride, job.bias_stride
    pack(job.kernels, room, panels.layout, job.bias + locate_block(tiling, block, strides, sizes), strides, sizes)
    if tiling.skips and not copy_kernels(job.kernels).all_finite(room, panels.bytes):
        worker.met_nonfinite = True


cdef inline Worker* worker_of(const Job* job, int index) noexcept nogil:
    return <Worker*>(job.worker_scratch + index * job.worker_bytes)


cdef void pack_shared_block(void* shared, int64_t block, int index) noexcept nogil:
    cdef Job* job = <Job*>shared
    pack_weights(job, worker_of(job, index), block, job.shared_panels + block * job.tiling.panels.bytes)


cdef void locate_task(const Job* job, int64_t index, Task* task) noexcept nogil:
    cdef Tiling* tiling = job.tiling
    cdef int64_t blocks = tiling.group_blocks * tiling.out_blocks
    cdef int level
    task.box_index, task.block = index // blocks, index % blocks
    task.group_block = task.block // tiling.out_blocks
    task.source = job.source + task.group_block * tiling.group_block * tiling.window.source_strides[kGroup]
    task.out = job.out + locate_block(tiling, task.block, tiling.out_strides, task.sizes)
    locate_box(&tiling.window, task.box_index, &task.box)
    for level in range(4):
        task.out += task.box.start[level] * tiling.out_strides[level]
        task.sizes[level] = task.box.size[level]


cdef void look_past(const Job* job, Worker* worker, int64_t index, const Task* task) noexcept nogil:
    """Lists what this worker will probably read and write after the arithmetic of this task."""
    cdef Tiling* tiling = job.tiling
    cdef Task coming
    cdef int64_t sizes[kAxes]
    cdef const char* source
    start_looking(&worker.tables.ahead)
    if not tiling.max_pieces or index + 1 == tiling.boxes * tiling.group_blocks * tiling.out_blocks:
        return
    locate_task(job, index + 1, &coming)
    if coming.box_index != task.box_index or coming.group_block != task.group_block:
        source = locate_source(&tiling.window, &coming.box, coming.source, sizes)
        sizes[kGroup], sizes[kChannel] = coming.sizes[kGroup], tiling.in_channels
        look_at(&worker.tables.ahead, tiling.max_pieces, source, tiling.window.source_strides, sizes, tiling.steps)
    if not tiling.staging_bytes:
        task = &coming
    look_at(&worker.tables.ahead, tiling.max_pieces, task.out, tiling.out_strides, task.sizes, tiling.steps)


cdef void convolve_box(void* shared, int64_t index, int worker_index) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Tiling* tiling = job.tiling
    cdef Worker* worker = worker_of(job, worker_index)
    cdef TapSpan spans[4]
    cdef Task task
    cdef int level
    locate_task(job, index, &task)
    cdef const char* window = fill_window(
        job.kernels, &tiling.window, &worker.filling, worker.window, task.source,
        &task.box, task.box_index, task.group_block, task.sizes[kGroup], tiling.in_channels,
    )
    cdef char* panels = job.shared_panels + task.block * tiling.panels.bytes if tiling.shares_panels else worker.panels
    if not tiling.shares_panels and worker.packed_block != task.block:
        pack_weights(job, worker, task.block, panels)
        worker.packed_block = task.block
    look_past(job, worker, index, &task)

    for level in range(4):
        spans[level].phase = spans[level].step = 0
        describe_span(&tiling.window.axes[level], &tiling.results[level], task.box.start[level], task.sizes[level], &spans[level])
    while True:
        # Most boxes are one class, and the same as the last.
        if memcmp(spans, worker.listed, sizeof(spans)):
            memcpy(worker.listed, spans, sizeof(spans))
            list_points(job, spans, &worker.tables)
            worker.tables.run_count = 0
            list_runs(tiling, spans, &worker.tables, 1, 0, tiling.panels.header)
        multiply_panels(
            job.kernels, &tiling.panels, &worker.tables, window, panels, worker.staging if tiling.staging_bytes else task.out,
            task.sizes[kGroup], task.sizes[kChannel], False,
        )
        if not next_class(tiling.window.axes, tiling.results, &task.box, spans):
            break
    if tiling.staging_bytes:
        unpack(job.kernels, worker.staging, tiling.results, task.out, tiling.out_strides, task.sizes)


def bookkeeping_bytes(int64_t points, int64_t runs, int64_t masks):
    """What a worker's scratch holds beside its window, staging area and panels."""
    return whole_lines(sizeof(Worker)) + whole_lines(points * sizeof(Point) + runs * sizeof(Run) + masks * sizeof(LaneMask))


cdef class Runner:
    """Runs a KernelCall of the planner's igemm.py."""

    cdef Tiling tiling
    cdef const Kernels* kernels
    cdef int64_t shared_bytes, worker_bytes, scratch_bytes

    def __init__(self, call):
        self.tiling, self.kernels = call.tiling, kernels_for(call.problem.itemsize)
        self.shared_bytes, self.worker_bytes, self.scratch_bytes = call.scratch.shared, call.scratch.per_worker, call.scratch.total

    def run(self, size_t out, size_t source, size_t weight, size_t bias=0, int64_t bias_stride=0):
        """False if padded taps were skipped though a weight is not finite. The output is then wrong."""
        cdef Tiling* tiling = &self.tiling
        cdef Buffer scratch = allocate(self.scratch_bytes)
        cdef Job job = Job(
            self.kernels, tiling, <const char*>source, <const char*>weight,
            bias_at(bias), bias_stride * self.kernels.itemsize,
            <char*>out, scratch.data, scratch.data + self.shared_bytes, self.worker_bytes,
        )
        cdef Worker* worker
        cdef int index
        cdef bint exact = True
        with nogil:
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
            if tiling.shares_panels:
                run_tasks(pack_shared_block, &job, tiling.group_blocks * tiling.out_blocks, tiling.workers)
            run_tasks(convolve_box, &job, tiling.boxes * tiling.group_blocks * tiling.out_blocks, tiling.workers)
            for index in range(tiling.workers):
                exact = exact and not worker_of(&job, index).met_nonfinite
        return exact

"""Pooling and its adjoints. Lanes span planes, so a box of planar ones is transposed on its way in and out.

Windows that pair off the elements of dense rows need no transposing.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native.kernels cimport Kernels, Loop, ceil_div
from convdrop._native.memory cimport whole_lines
from convdrop._native.pool_kernels cimport Pool, Range, Span, kPoolMax, kPoolSum, kPoolUnmark, pool_kernels, range_of
from convdrop._native.runtime cimport kernels_for, kernels_of, run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.strided cimport Nest, add_loop, copy_nest, order_by, pad_loops


cdef enum:
    kElementsPerWorker = 1 << 15
    kLine = 64
    kLinesInBlock = 8  # of planes that need no packing
    kBox = 512  # positions that a box aims at, among its sources and among its targets
    kLargestWindow = 8192  # beyond it, planes are read one at a time where they lie
    kFewestPacked = 3  # fewer planes are read in that way too
    kWindowsInBox = 16  # or their overlap would be packed over and over


cdef struct Job:
    const Kernels* kernels
    Pool whole  # the operands, at plane 0
    Span spans[3]
    int64_t targets[3]
    int64_t sources[3]
    int64_t side[3]  # of a box of targets
    Loop planes, samples
    bint packs  # whether planes that do not fill a dense line are copied into one
    int64_t lanes, blocks  # the planes of a block, of which the last takes what is left
    int64_t boxes, buffer_bytes, scratch_bytes
    char* scratch
    bint pairs, is_adjoint  # whether `pool_pairs` takes it, and as what


cdef dict MODES = {"sum": kPoolSum, "max": kPoolMax, "unmark": kPoolUnmark}


cdef void transfer(
    const Job* job, int operand, char* plain, char* packed, const Range* box, int64_t planes, bint packing
) noexcept nogil:
    cdef Nest nest
    cdef int64_t size, dense = kLine, stride = job.planes.stride[operand], itemsize = job.kernels.itemsize
    cdef int axis
    nest.depth = 0
    add_loop(&nest, planes, itemsize if packing else stride, stride if packing else itemsize, 0)
    for axis in range(2, -1, -1):
        size, stride = box[axis].end - box[axis].first, job.whole.stride[operand][axis]
        if size <= 0:
            return
        add_loop(&nest, size, dense if packing else stride, stride if packing else dense, 0)
        plain += box[axis].first * stride
        dense *= size
    copy_nest(kernels_for(itemsize), &nest, packed if packing else plain, plain if packing else packed, packing)


cdef void redirect(Pool* pool, int operand, char* buffer, const Range* box) noexcept nogil:
    cdef int64_t dense = kLine, before = 0
    cdef int axis
    for axis in range(2, -1, -1):
        pool.stride[operand][axis] = dense
        before += box[axis].first * dense
        dense *= max(box[axis].end - box[axis].first, 0)
    pool.data[operand] = <char*>(<size_t>buffer - before)


cdef void pool_box(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Pool pool = job.whole
    cdef char* buffers = job.scratch + worker * job.scratch_bytes
    cdef Range* ranges = <Range*>(buffers + 3 * job.buffer_bytes)
    cdef Range boxes[2][3]  # of the targets, then of the sources
    cdef char* plain[3]
    cdef int64_t i, count, box = task % job.boxes, block = task // job.boxes % job.blocks, sample = task // job.boxes // job.blocks
    if job.planes.stride[1] == job.kernels.itemsize:
        # Channels are innermost, so a box's blocks share pages and pairs of cache lines.
        block, box = task % job.blocks, task // job.blocks % job.boxes
    cdef int64_t planes = job.lanes if block < job.blocks - 1 else job.planes.size - block * job.lanes
    pool.plane_bytes = kLine if job.packs else planes * job.kernels.itemsize
    cdef int axis, operand
    cdef bint read
    for axis in range(2, -1, -1):
        count = ceil_div(job.targets[axis], job.side[axis])
        pool.first[axis], box = box % count * job.side[axis], box // count
        pool.count[axis] = min(job.side[axis], job.targets[axis] - pool.first[axis])
        boxes[0][axis], boxes[1][axis] = Range(pool.first[axis], pool.first[axis] + pool.count[axis]), Range(job.sources[axis], 0)
        for i in range(pool.count[axis]):
            ranges[i] = range_of(job.spans[axis], pool.first[axis] + i, job.sources[axis])
            boxes[1][axis] = Range(min(boxes[1][axis].first, ranges[i].first), max(boxes[1][axis].end, ranges[i].end))
        pool.ranges[axis] = ranges
        ranges += pool.count[axis]
    for operand in range(3):
        plain[operand] = NULL
        if pool.data[operand] == NULL:
            continue
        pool.data[operand] += sample * job.samples.stride[operand] + block * job.lanes * job.planes.stride[operand]
        if job.packs and (planes < job.lanes or job.planes.stride[operand] != job.kernels.itemsize):
            read = operand == 1 or (operand == 2 and pool.mode == kPoolUnmark)
            if read:
                transfer(job, operand, pool.data[operand], buffers + operand * job.buffer_bytes, boxes[read], planes, True)
            else:
                plain[operand] = pool.data[operand]
            redirect(&pool, operand, buffers + operand * job.buffer_bytes, boxes[read])
    pool_kernels(job.kernels).pool(&pool)
    for operand in range(3):
        if plain[operand] != NULL:
            transfer(job, operand, plain[operand], buffers + operand * job.buffer_bytes, boxes[0], planes, False)


cdef void pool_planes(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Pool pool = job.whole
    cdef int64_t plane, sample = task // job.blocks, first = task % job.blocks * job.lanes
    cdef int operand
    for plane in range(first, min(first + job.lanes, job.planes.size)):
        for operand in range(3):
            if pool.data[operand]:
                pool.data[operand] = job.whole.data[operand] + sample * job.samples.stride[operand] + plane * job.planes.stride[operand]
        pool_kernels(job.kernels).pool_pairs(&pool, job.is_adjoint)


cdef bint pairs_off(const Job* job, int operands, bint is_adjoint) noexcept:
    """Whether each target of a row reads two elements of its own, or in an adjoint, each two targets read one."""
    cdef int64_t i, itemsize = job.kernels.itemsize, pairs = job.targets[2] >> is_adjoint
    cdef Range found
    if not pool_kernels(job.kernels).pool_pairs or job.whole.mode == (kPoolMax if is_adjoint else kPoolUnmark):
        return False
    if pairs * itemsize < 16 or job.spans[2].step != 1:
        return False
    for i in range(operands):
        if job.whole.stride[i][2] != itemsize:
            return False
    for i in range(job.targets[2]):
        found = range_of(job.spans[2], i, job.sources[2])
        if is_adjoint and i == 2 * pairs:
            return found.end <= found.first
        if found.first != (i // 2 if is_adjoint else 2 * i) or found.end != found.first + 2 - is_adjoint:
            return False
    return True


cdef int64_t sources_of_box(const Job* job) noexcept:
    """At least as many as any box reads."""
    cdef int64_t count = 1
    cdef int axis
    cdef const Span* span
    for axis in range(3):
        span = &job.spans[axis]
        count *= min(job.sources[axis], ceil_div((job.side[axis] - 1) * span.scale + span.end - span.begin, span.divisor))
    return count


cdef int64_t choose_box(Job* job) noexcept:
    """Returns the positions that it needs scratch for."""
    cdef int axis
    for axis in range(3):
        job.side[axis] = 1
    cdef int64_t aim = min(kLargestWindow, max(kBox, kWindowsInBox * sources_of_box(job)))
    for axis in range(3):
        job.side[axis] = job.targets[axis]
    for axis in range(3):
        while job.side[axis] > 1 and max(sources_of_box(job), job.side[0] * job.side[1] * job.side[2]) > aim:
            job.side[axis] = ceil_div(job.side[axis], 2)
    return max(sources_of_box(job), job.side[0] * job.side[1] * job.side[2])


cdef bint has_dense_planes(const Job* job, int operands) noexcept:
    """Whether each position holds at least a line of planes in every operand, as in a channels-last image."""
    cdef int operand
    for operand in range(operands):
        if job.planes.stride[operand] != job.kernels.itemsize:
            return False
    return job.planes.size * job.kernels.itemsize >= kLine


cdef class PoolStep(Step):
    """`Backend.pool`."""

    cdef Job job
    cdef int64_t tasks
    cdef int workers
    cdef bint has_marks
    cdef bytearray ranges

    def __init__(self, str mode, out, x, marks, spans):
        cdef Job* job = &self.job
        cdef Nest nest
        cdef int64_t itemsize = out.dtype.itemsize
        cdef int64_t leading[2][3]
        cdef int axis, operand
        job.kernels, job.whole.mode = kernels_of(out.dtype), MODES[mode]
        for operand, array in enumerate((out, x, marks)):
            strides = (0,) * 5 if array is None else array.strides
            leading[0][operand], leading[1][operand] = strides[0] * itemsize, strides[1] * itemsize
            for axis in range(3):
                job.whole.stride[operand][axis] = strides[2 + axis] * itemsize
        for axis in range(3):
            scale, begin, end, divisor, step = spans[axis]
            job.spans[axis], job.whole.step[axis] = Span(scale, begin, end, divisor, step), step
            job.targets[axis], job.sources[axis] = out.shape[2 + axis], x.shape[2 + axis]
        cdef const int64_t* plane = &job.targets[0] if job.whole.mode == kPoolUnmark else &job.sources[0]
        job.whole.pitch[0], job.whole.pitch[1] = plane[1] * plane[2], plane[2]

        nest.depth = 0
        for axis in range(1, -1, -1):
            add_loop(&nest, out.shape[axis], leading[axis][0], leading[axis][1], leading[axis][2])
        order_by(&nest, 0)
        pad_loops(&nest)
        job.planes, job.samples = nest.loops[0], nest.loops[1]
        self.has_marks = marks is not None
        if not self.plan_pairs():
            self.plan_boxes()

    cdef void plan_boxes(self) noexcept:
        """A task is one box of targets in one block of planes."""
        cdef Job* job = &self.job
        cdef int axis
        cdef int64_t itemsize = job.kernels.itemsize
        cdef int64_t positions = choose_box(job)
        if has_dense_planes(job, 2 + self.has_marks):
            job.lanes = min(job.planes.size, kLinesInBlock * kLine // itemsize)
            job.blocks = job.planes.size // job.lanes
        else:
            job.packs = positions <= kLargestWindow and job.planes.size >= kFewestPacked
            job.lanes = kLine // itemsize if job.packs else 1
            job.blocks = ceil_div(job.planes.size, job.lanes)
        job.boxes = 1
        for axis in range(3):
            job.boxes *= ceil_div(job.targets[axis], job.side[axis])
        job.buffer_bytes = positions * kLine if job.packs else 0
        job.scratch_bytes = 3 * job.buffer_bytes + whole_lines((job.side[0] + job.side[1] + job.side[2]) * sizeof(Range))

        self.tasks = job.samples.size * job.blocks * job.boxes
        self.workers = min(self.tasks, workers_for(self.tasks * positions * job.lanes, kElementsPerWorker))
        self.scratch_bytes = self.workers * job.scratch_bytes

    cdef bint plan_pairs(self) except -1:
        """Threads share out whole planes, so it declines if they are too few."""
        cdef Job* job = &self.job
        cdef int64_t i, planes = job.planes.size * job.samples.size
        cdef int64_t plane = max(job.targets[0] * job.targets[1] * job.targets[2], job.sources[0] * job.sources[1] * job.sources[2])
        self.workers, job.is_adjoint = workers_for(planes * plane, kElementsPerWorker), job.targets[2] > job.sources[2]
        if planes < self.workers or not pairs_off(job, 2 + self.has_marks, job.is_adjoint):
            return False
        self.ranges = bytearray((job.targets[0] + job.targets[1]) * sizeof(Range))
        cdef Range* ranges = <Range*><char*>self.ranges
        job.whole.ranges[0], job.whole.ranges[1] = ranges, ranges + job.targets[0]
        for axis in range(2):
            for i in range(job.targets[axis]):
                ranges[axis * job.targets[0] + i] = range_of(job.spans[axis], i, job.sources[axis])
        job.whole.count, job.pairs, job.lanes = job.targets, True, ceil_div(kLargestWindow, plane)
        job.blocks = ceil_div(job.planes.size, job.lanes)
        self.tasks = job.samples.size * job.blocks
        return True

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        job.whole.data[0], job.whole.data[1], job.scratch = operands[0], operands[1], scratch
        if self.has_marks:
            job.whole.data[2] = operands[2]
        if job.packs and job.planes.size % job.lanes:
            # Spare lanes are computed too, and a stray subnormal in one would be slow.
            memset(scratch, 0, self.scratch_bytes)
        run_tasks(pool_planes if job.pairs else pool_box, &job, self.tasks, self.workers)
        return 0

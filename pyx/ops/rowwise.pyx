"""Softmax and layer norm, a strip of rows at a time, so that all passes but the first find it in L1.

They run the operators of _functions/reductions.py and _ops/normalize.py in the same order.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from convdrop._native.elementwise_kernels cimport Box, elementwise_kernels, kShortestRow
from convdrop._native.kernels cimport Kernels, ceil_div, kSumChunk, kSumLanes
from convdrop._native.memory cimport whole_lines
from convdrop._native.reduction cimport (
    ReducingStep, Reduction, has_dense_rows, kMostStripRows, locate_rows, read_reduction, stage_rows, strip_width,
)
from convdrop._native.rows cimport PerRow, kRescaleCubes, rescale_rows, take_means
from convdrop._native.runtime cimport Task, run_tasks, workers_for
from convdrop._native.sum_kernels cimport sum_kernels
from convdrop._native.walk cimport Operation, Walk, bind, kSlots, operator_index, positions, run_box


cdef enum:
    kElementsPerWorker = 1 << 13
    kStripBytes = 12 << 10
    # Threads share out whole rows, so the separate operators balance longer ones better.
    kLongestSoftmax = 1 << 18
    kLongestLayerNorm = 1 << 14


cdef enum:
    # The slots of layer norm.
    kOut, kX, kWeight, kBias, kEps, kCount


cdef enum:
    # Softmax has the first two of those, and these if it keeps them for a gradient.
    kPowers = 2
    kTotals = 3


cdef struct Job:
    const Reduction* reduction
    bint logarithm
    unsigned staged  # a bit for each slot whose rows are not dense
    int64_t width, strips, tile_bytes, worker_bytes
    # Set by each run.
    char* data[kSlots]
    char* scratch


cdef struct Matrix:
    # An operand of a Box with two loops.
    char* data
    int64_t inner, outer


cdef int COPY = operator_index("copy"), SUB = operator_index("sub"), DIV = operator_index("div"), MAXIMUM = operator_index("maximum")
cdef int EXP = operator_index("exp"), LOG = operator_index("log"), SQUARE = operator_index("centered_square")
cdef int INVERSE_DEVIATION = operator_index("inverse_deviation"), NORMALIZE = operator_index("normalize_weighted")


cdef inline void place(Box* box, int slot, Matrix matrix) noexcept nogil:
    box.data[slot], box.stride[slot][0], box.stride[slot][1], box.stride[slot][2] = matrix.data, matrix.inner, matrix.outer, 0


cdef Box* unary(Box* box, int64_t inner, int64_t outer, Matrix out, Matrix a) noexcept nogil:
    """Fills in `box` for two loops of these sizes over a result and one operand, and returns it."""
    box.size[0], box.size[1], box.size[2], box.prefetch[0], box.prefetch[1] = inner, outer, 1, 0, 0
    place(box, 0, out)
    place(box, 1, a)
    return box


cdef inline Box* binary(Box* box, int64_t inner, int64_t outer, Matrix out, Matrix a, Matrix b) noexcept nogil:
    place(unary(box, inner, outer, out, a), 2, b)
    return box


cdef void apply(const Kernels* kernels, int operator, int operands, const Box* box) noexcept nogil:
    cdef Operation operation
    cdef int slot
    operation.kernel, operation.sums, operation.slots = elementwise_kernels(kernels).operators[operator], False, 1 + operands
    for slot in range(operation.slots):
        operation.itemsize[slot] = kernels.itemsize
    run_box(&operation, box)


cdef Matrix rows_of(const Job* job, int slot, char** data, int64_t rows, char* tile) noexcept nogil:
    """A strip of one slot, with its rows along the inner loop. If that takes `tile`, an operand is copied there."""
    cdef const Reduction* reduction = job.reduction
    cdef int64_t itemsize = reduction.kernels.itemsize, apart = reduction.kept.loops[0].stride[slot]
    if reduction.operation.is_number[slot]:
        return Matrix(data[slot], 0, 0)
    if not job.staged >> slot & 1:
        return Matrix(data[slot], itemsize, apart)
    if slot != kOut:
        stage_rows(reduction, slot, tile, data[slot], rows, True)
    return Matrix(tile, itemsize, reduction.length * itemsize)


cdef int64_t locate_strip(const Job* job, int64_t task, char** data) noexcept nogil:
    """Returns how many rows it has. The last strip takes what is left."""
    cdef int64_t strip = task % job.strips
    locate_rows(job.reduction, <char**>job.data, task // job.strips, strip * job.width, data)
    return job.width if strip < job.strips - 1 else job.reduction.across - strip * job.width


cdef inline bint keeps_parts(const Job* job) noexcept nogil:
    return job.reduction.operation.slots > kPowers


cdef void keep_totals(const Job* job, char** data, const char* totals, int64_t rows) noexcept nogil:
    if keeps_parts(job):
        memcpy(data[kTotals], totals, rows * job.reduction.kernels.itemsize)


cdef void softmax_along(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef const Kernels* kernels = job.reduction.kernels
    cdef char* data[kSlots]
    cdef int64_t values[kMostStripRows]
    cdef int64_t rows = locate_strip(job, task, data), length = job.reduction.length, itemsize = kernels.itemsize
    cdef Box box
    cdef Matrix shifted = Matrix(job.scratch + worker * job.worker_bytes, itemsize, length * itemsize)
    cdef Matrix powers = Matrix(shifted.data + job.logarithm * job.tile_bytes, itemsize, shifted.outer)
    cdef Matrix each = Matrix(<char*>values, 0, itemsize), in_line = Matrix(<char*>values, itemsize, 0)
    cdef Matrix out = rows_of(job, kOut, data, rows, shifted.data), x = rows_of(job, kX, data, rows, shifted.data)
    sum_kernels(kernels).maxima(unary(&box, length, rows, each, x))
    apply(kernels, SUB, 2, binary(&box, length, rows, shifted, x, each))
    if keeps_parts(job):
        powers = rows_of(job, kPowers, data, rows, NULL)
    if powers.outer == shifted.outer:
        unary(&box, length * rows, 1, powers, shifted)
    else:
        unary(&box, length, rows, powers, shifted)
    if not job.staged:
        box.prefetch[0] = <size_t>x.data + rows * x.outer - <size_t>powers.data
    apply(kernels, EXP, 1, &box)
    sum_kernels(kernels).terms[COPY].along(unary(&box, length, rows, each, powers))
    keep_totals(job, data, each.data, rows)
    if job.logarithm:
        apply(kernels, LOG, 1, unary(&box, rows, 1, in_line, in_line))
        apply(kernels, SUB, 2, binary(&box, length, rows, out, shifted, each))
    else:
        apply(kernels, DIV, 2, binary(&box, length, rows, out, powers, each))
    if job.staged >> kOut & 1:
        stage_rows(job.reduction, kOut, out.data, data[kOut], rows, False)


cdef inline Matrix from_index(Matrix matrix, int64_t index) noexcept nogil:
    return Matrix(matrix.data + index * matrix.outer, matrix.inner, matrix.outer)


cdef void softmax_across(void* shared, int64_t task, int worker) noexcept nogil:
    """For rows that lie side by side, as a planar image's channels do. The inner loop runs over the rows."""
    cdef Job* job = <Job*>shared
    cdef const Kernels* kernels = job.reduction.kernels
    cdef char* data[kSlots]
    cdef int64_t values[kMostStripRows]
    cdef int64_t rows = locate_strip(job, task, data), length = job.reduction.length, itemsize = kernels.itemsize
    cdef Box box
    cdef Matrix shifted = Matrix(job.scratch + worker * job.worker_bytes, itemsize, rows * itemsize)
    cdef Matrix powers = Matrix(shifted.data + job.logarithm * job.tile_bytes, itemsize, shifted.outer)
    cdef Matrix each = Matrix(<char*>values, itemsize, 0)
    cdef Matrix out = Matrix(data[kOut], itemsize, job.reduction.summed.loops[0].stride[kOut])
    cdef Matrix x = Matrix(data[kX], itemsize, job.reduction.summed.loops[0].stride[kX])
    # The maximum is found by halving. That could change only the sign of a zero that occurs twice, which no result keeps.
    cdef int64_t left = ceil_div(length, 2)
    apply(kernels, MAXIMUM, 2, binary(&box, rows, left, shifted, x, from_index(x, length - left)))
    while left > 1:
        apply(kernels, MAXIMUM, 2, binary(&box, rows, left // 2, shifted, shifted, from_index(shifted, left - left // 2)))
        left -= left // 2
    memcpy(values, shifted.data, rows * itemsize)
    apply(kernels, SUB, 2, binary(&box, rows, length, shifted, x, each))
    apply(kernels, EXP, 1, unary(&box, rows * length, 1, powers, shifted))
    sum_kernels(kernels).terms[COPY].across(unary(&box, rows, length, each, powers), powers.data + job.tile_bytes)
    keep_totals(job, data, each.data, rows)
    if keeps_parts(job):
        apply(kernels, COPY, 1, unary(&box, rows, length, Matrix(data[kPowers], itemsize, out.outer), powers))
    if job.logarithm:
        apply(kernels, LOG, 1, unary(&box, rows, 1, each, each))
    apply(kernels, SUB if job.logarithm else DIV, 2, binary(&box, rows, length, out, shifted, each))


cdef void normalize_strip(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef const Reduction* reduction = job.reduction
    cdef const Kernels* kernels = reduction.kernels
    cdef char* data[kSlots]
    cdef char* tile = job.scratch + worker * job.worker_bytes
    cdef int64_t values[3][kMostStripRows]
    cdef int64_t rows = locate_strip(job, task, data), length = reduction.length, itemsize = kernels.itemsize
    cdef Box box
    cdef Matrix out = rows_of(job, kOut, data, rows, tile), x = rows_of(job, kX, data, rows, tile)
    cdef Matrix mean = Matrix(<char*>values[0], 0, itemsize), squares = Matrix(<char*>values[1], 0, itemsize)
    cdef Matrix rescale = Matrix(<char*>values[2], 0, itemsize), in_line = Matrix(squares.data, itemsize, 0)
    cdef PerRow[5] found = [
        PerRow(rescale.data, itemsize), PerRow(data[kX], reduction.kept.loops[0].stride[kX]), PerRow(mean.data, itemsize),
        PerRow(squares.data, itemsize), PerRow(data[kEps], 0),
    ]
    # With zeros after a few rows' moments, the operator on them needs no staging.
    memset(squares.data, 0, kShortestRow * itemsize)
    memset(rescale.data, 0, kShortestRow * itemsize)
    sum_kernels(kernels).terms[COPY].along(unary(&box, length, rows, mean, x))
    take_means(reduction.rows, mean.data, found[1], rows)
    sum_kernels(kernels).terms[SQUARE].along(binary(&box, length, rows, squares, x, mean))
    rescale_rows(reduction.rows, kRescaleCubes, found, rows)
    binary(&box, max(rows, kShortestRow), 1, in_line, in_line, Matrix(data[kCount], 0, 0))
    place(&box, 3, Matrix(data[kEps], 0, 0))
    place(&box, 4, Matrix(rescale.data, itemsize, 0))
    apply(kernels, INVERSE_DEVIATION, 4, &box)
    binary(&box, length, rows, out, x, mean)
    place(&box, 3, squares)  # by now the inverse deviations
    place(&box, 4, rows_of(job, kWeight, data, rows, tile + job.tile_bytes))
    place(&box, 5, rescale)
    place(&box, 6, rows_of(job, kBias, data, rows, tile + 2 * job.tile_bytes))
    if not job.staged:
        box.prefetch[0] = <size_t>x.data + rows * x.outer - <size_t>out.data
    apply(kernels, NORMALIZE, 6, &box)
    if job.staged >> kOut & 1:
        stage_rows(reduction, kOut, out.data, data[kOut], rows, False)


cdef class RowwiseStep(ReducingStep):
    cdef Job job
    cdef Task task
    cdef int64_t tasks

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        job.scratch = scratch
        bind(&self.reduction.operation, operands, job.data)
        run_tasks(self.task, &job, self.tasks, self.workers)
        return 0

    cdef void cut_along(self, int staged_slots) noexcept:
        """Strips for a task whose inner loop runs along a row. It stages the first slots, where their rows are not dense."""
        cdef const Reduction* reduction = &self.reduction
        cdef Job* job = &self.job
        cdef int slot
        for slot in range(staged_slots):
            job.staged |= (not (reduction.operation.is_number[slot] or has_dense_rows(reduction, slot))) << slot
        job.width = strip_width(reduction, kStripBytes, job.staged, self.workers)
        job.strips = ceil_div(reduction.across, job.width)
        job.tile_bytes = whole_lines(job.width * reduction.length * reduction.kernels.itemsize)

    cdef void cut_across(self) noexcept:
        """Strips for `softmax_across`, and scratch for the lanes of its sums. The last strip may be nearly twice as wide."""
        cdef Job* job = &self.job
        cdef int64_t across = self.reduction.across, length = self.reduction.length, itemsize = self.reduction.kernels.itemsize
        job.width = min(kMostStripRows // 2, max(2, kStripBytes // (length * itemsize * kShortestRow)) * kShortestRow)
        job.strips = max(1, across // job.width)
        cdef int64_t widest = max(job.width, ceil_div(across - (job.strips - 1) * job.width, kShortestRow) * kShortestRow)
        job.tile_bytes, job.worker_bytes = whole_lines(widest * length * itemsize), kSumLanes * widest * itemsize


cdef RowwiseStep prepared(const Reduction* reduction, Task task, int tiles, bint logarithm):
    """Each worker gets `tiles` of a strip's size."""
    cdef RowwiseStep step = RowwiseStep.__new__(RowwiseStep)
    cdef Job* job = &step.job
    step.adopt(reduction)
    step.task, step.workers = task, workers_for(positions(reduction.kept) * reduction.length, kElementsPerWorker)
    job.reduction, job.logarithm = &step.reduction, logarithm
    if task == softmax_across:
        step.cut_across()
    else:
        step.cut_along(reduction.operation.slots if task == normalize_strip else kPowers)
    job.worker_bytes += tiles * job.tile_bytes
    step.tasks = reduction.outer * job.strips
    step.workers = min(step.workers, step.tasks)
    step.scratch_bytes = step.workers * job.worker_bytes
    return step


cdef bint lie_side_by_side(const Reduction* reduction) noexcept:
    cdef const int64_t* apart = &reduction.kept.loops[0].stride[0]
    if not apart[kOut] == apart[kX] == reduction.kernels.itemsize:
        return False
    return reduction.across >= kShortestRow and 1 < reduction.length <= kSumChunk


def softmax(out, x, int axis, bint logarithm, parts=()):
    """Prepares `Backend.softmax`, which only the shape can make it decline, or `softmax_with_parts`."""
    cdef Reduction reduction
    cdef Walk walks[2]
    cdef tuple shape = x.shape
    read_reduction(&reduction, walks, "copy", out, shape[:axis] + (1,) + shape[axis + 1:], shape, (x, *parts))
    if reduction.length > kLongestSoftmax:
        return None
    if parts and reduction.across > 1 and reduction.kept.loops[0].stride[kTotals] != reduction.kernels.itemsize:
        return None
    if lie_side_by_side(&reduction):
        return prepared(&reduction, softmax_across, 1 + logarithm, logarithm)
    if parts and not has_dense_rows(&reduction, kPowers):
        return None
    return prepared(&reduction, softmax_along, 1 + logarithm, logarithm)


def layer_norm(out, x, weight, bias, int first_axis, eps):
    """Prepares `Backend.layer_norm`. Only the shape can make it decline."""
    cdef Reduction reduction
    cdef Walk walks[2]
    cdef tuple shape = x.shape
    cdef int64_t size, length = 1
    for size in shape[first_axis:]:
        length *= size
    if length > kLongestLayerNorm:
        return None
    kept_shape = shape[:first_axis] + (1,) * (len(shape) - first_axis)
    read_reduction(&reduction, walks, "copy", out, kept_shape, shape, (x, weight, bias, eps, length))
    return prepared(&reduction, normalize_strip, 3, False)

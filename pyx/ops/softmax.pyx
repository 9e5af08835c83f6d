"""Softmax and its logarithm, a strip of rows at a time, so that all passes but the first find it in L1.

It runs the operators of _functions/reductions.py in the same order.
"""

from libc.stdint cimport int64_t

from convdrop._native.elementwise_kernels cimport Box, elementwise_kernels
from convdrop._native.kernels cimport Kernels, ceil_div
from convdrop._native.memory cimport whole_lines
from convdrop._native.reduction cimport (
    ReducingStep, Reduction, has_dense_rows, kMostStripRows, locate_rows, read_reduction, stage_rows, strip_width,
)
from convdrop._native.runtime cimport run_tasks, workers_for
from convdrop._native.sum_kernels cimport sum_kernels
from convdrop._native.walk cimport Operation, Walk, operator_index, positions, run_box


cdef enum:
    kElementsPerWorker = 1 << 13
    kStripBytes = 8 << 10
    kLongestRow = 1 << 18  # threads share out whole rows, and a longer one is in no cache anyway


cdef struct Job:
    const Reduction* reduction
    bint logarithm, stages_out, stages_x
    int64_t width, strips, tile_bytes
    # Set by each run.
    char** data
    char* scratch


cdef struct Matrix:
    # Rows that are dense, or with an `element` stride of 0 have one value each.
    char* data
    int64_t element, row


cdef int COPY = operator_index("copy"), SUB = operator_index("sub"), DIV = operator_index("div")
cdef int EXP = operator_index("exp"), LOG = operator_index("log")


cdef inline void place(Box* box, int slot, Matrix matrix) noexcept nogil:
    box.data[slot], box.stride[slot][0], box.stride[slot][1], box.stride[slot][2] = matrix.data, matrix.element, matrix.row, 0


cdef inline Box* over(Box* box, int64_t length, int64_t rows, Matrix out, Matrix a) noexcept nogil:
    box.size[0], box.size[1], box.size[2], box.prefetch[0], box.prefetch[1] = length, rows, 1, 0, 0
    place(box, 0, out)
    place(box, 1, a)
    return box


cdef void apply(const Kernels* kernels, int operator, Box* box, const Matrix* b) noexcept nogil:
    """`b` is the second operand, or null."""
    cdef Operation operation
    operation.kernel, operation.sums, operation.slots = elementwise_kernels(kernels).operators[operator], False, 3 if b else 2
    operation.itemsize[0] = operation.itemsize[1] = operation.itemsize[2] = kernels.itemsize
    if b:
        place(box, 2, b[0])
    run_box(&operation, box)


cdef void run_strip(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef const Reduction* reduction = job.reduction
    cdef const Kernels* kernels = reduction.kernels
    cdef char* data[2]
    cdef int64_t values[kMostStripRows]
    cdef int64_t first = task % job.strips * job.width, rows = min(job.width, reduction.across - first)
    cdef int64_t length = reduction.length, itemsize = kernels.itemsize
    cdef Box box
    locate_rows(reduction, job.data, task // job.strips, first, data)
    cdef Matrix shifted = Matrix(job.scratch + worker * (1 + job.logarithm) * job.tile_bytes, itemsize, length * itemsize)
    cdef Matrix powers = Matrix(shifted.data + job.logarithm * job.tile_bytes, itemsize, shifted.row)
    cdef Matrix each = Matrix(<char*>values, 0, itemsize), in_line = Matrix(<char*>values, itemsize, 0)
    cdef Matrix out = shifted if job.stages_out else Matrix(data[0], itemsize, reduction.kept.loops[0].stride[0])
    cdef Matrix x = shifted if job.stages_x else Matrix(data[1], itemsize, reduction.kept.loops[0].stride[1])
    if job.stages_x:
        stage_rows(reduction, 1, x.data, data[1], rows, True)
    sum_kernels(kernels).maxima(over(&box, length, rows, each, x))
    apply(kernels, SUB, over(&box, length, rows, shifted, x), &each)
    apply(kernels, EXP, over(&box, length * rows, 1, powers, shifted), NULL)
    sum_kernels(kernels).terms[COPY].along(over(&box, length, rows, each, powers))
    if job.logarithm:
        apply(kernels, LOG, over(&box, rows, 1, in_line, in_line), NULL)
    apply(kernels, SUB if job.logarithm else DIV, over(&box, length, rows, out, shifted), &each)
    if job.stages_out:
        stage_rows(reduction, 0, out.data, data[0], rows, False)


cdef class SoftmaxStep(ReducingStep):
    cdef Job job

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        job.data, job.scratch = operands, scratch
        run_tasks(run_strip, &job, positions(self.reduction.kept) // self.reduction.across * job.strips, self.workers)
        return 0


def prepare(out, x, int axis, bint logarithm):
    """Prepares `Backend.softmax`. Only the shape can make it decline."""
    cdef Reduction reduction
    cdef Walk walks[2]
    cdef tuple shape = x.shape
    read_reduction(&reduction, walks, "copy", out, shape[:axis] + (1,) + shape[axis + 1:], shape, (x,))
    if reduction.length > kLongestRow:
        return None
    cdef SoftmaxStep step = SoftmaxStep.__new__(SoftmaxStep)
    cdef Job* job = &step.job
    step.adopt(&reduction)
    step.workers = workers_for(positions(reduction.kept) * reduction.length, kElementsPerWorker)
    job.reduction, job.logarithm = &step.reduction, logarithm
    job.stages_out, job.stages_x = not has_dense_rows(&reduction, 0), not has_dense_rows(&reduction, 1)
    job.width = strip_width(&reduction, kStripBytes, job.stages_out | job.stages_x << 1, step.workers)
    job.strips = ceil_div(reduction.across, job.width)
    job.tile_bytes = whole_lines(job.width * reduction.length * reduction.kernels.itemsize)
    step.workers = min(step.workers, positions(reduction.kept) // reduction.across * job.strips)
    step.scratch_bytes = step.workers * (1 + logarithm) * job.tile_bytes
    return step

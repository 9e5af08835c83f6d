"""Finds the scale that keeps each row's squares or powers in range. See include/moments.h."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from convdrop._native.kernels cimport ceil_div
from convdrop._native.reduce cimport split_loops
from convdrop._native.rows cimport Rescaling, Rows, Strip, describe_rows, kRescaleCubes, kRescalePowers, kRescaleSquares, rescale_rows
from convdrop._native.runtime cimport run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.walk cimport Layouts, Operation, Walk, bind, kSlots, locate, positions, read_operation, stored, walk_in


cdef enum:
    kRowsPerWorker = 1 << 14


cdef struct Job:
    Rescaling kind
    Operation operation
    const Walk* kept
    const Rows* rows
    char* data[kSlots]
    int64_t count, share


KINDS = {"rescale_squares": kRescaleSquares, "rescale_cubes": kRescaleCubes, "rescale_powers": kRescalePowers}


cdef void rescale_share(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef char* data[kSlots]
    cdef Strip strips[kSlots]
    cdef int64_t index[3]
    cdef int64_t width, first = task * job.share, end = min(first + job.share, job.count)
    cdef int slot
    while first < end:
        memcpy(data, job.data, sizeof(data))
        locate(job.kept, job.operation.slots, first, data, index)
        width = min(job.kept.loops[0].size - index[0], end - first)
        for slot in range(job.operation.slots):
            strips[slot] = Strip(data[slot], job.kept.loops[0].stride[slot])
        rescale_rows(job.rows, job.kind, strips, width)
        first += width


cdef class RescaleStep(Step):
    """`Backend.sum`, for the terms in KINDS."""

    cdef Job job
    cdef Rows rows
    cdef bytes kept

    def __init__(self, str term, out, tuple shape, operands):
        cdef Layouts layouts
        cdef Walk kept, summed
        read_operation(&self.job.operation, &layouts, "copy", out.dtype, shape, out, operands)
        split_loops(&kept, &summed, &layouts, out.shape)
        describe_rows(&self.rows, &summed, 1, out.dtype.itemsize)
        self.kept = stored(&kept)
        self.job.kind, self.job.kept, self.job.rows, self.job.count = KINDS[term], walk_in(self.kept), &self.rows, positions(&kept)

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        bind(&job.operation, operands, job.data)
        # Nearly every row is settled by its sum of squares, so its length is no measure of the work.
        cdef int workers = workers_for(job.count, kRowsPerWorker)
        job.share = job.count if workers == 1 else ceil_div(job.count, 4 * workers)
        run_tasks(rescale_share, &job, ceil_div(job.count, job.share), workers)
        return 0

    def __sizeof__(self):
        return type(self).__basicsize__ + self.kept.__sizeof__()

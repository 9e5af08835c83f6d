"""Finds the scale that keeps each row's squares or powers in range. See include/moments.h."""

from libc.stdint cimport int64_t

from convdrop._native.kernels cimport ceil_div
from convdrop._native.reduction cimport ReducingStep, Reduction, locate_rows, read_reduction
from convdrop._native.rows cimport PerRow, Rescaling, kRescaleCubes, kRescalePowers, kRescaleSquares, rescale_rows
from convdrop._native.runtime cimport run_tasks, task_share, workers_for
from convdrop._native.walk cimport Walk, bind, kSlots, positions


cdef enum:
    kRowsPerWorker = 1 << 14


cdef struct Job:
    Rescaling kind
    const Reduction* reduction
    char* data[kSlots]
    int64_t count, share


KINDS = {"rescale_squares": kRescaleSquares, "rescale_cubes": kRescaleCubes, "rescale_powers": kRescalePowers}


cdef void rescale_share(void* shared, int64_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef const Reduction* reduction = job.reduction
    cdef char* data[kSlots]
    cdef PerRow strips[kSlots]
    cdef int64_t width, first = task * job.share, end = min(first + job.share, job.count)
    cdef int slot
    while first < end:
        locate_rows(reduction, job.data, first // reduction.across, first % reduction.across, data)
        width = min(reduction.across - first % reduction.across, end - first)
        for slot in range(reduction.operation.slots):
            strips[slot] = PerRow(data[slot], reduction.kept.loops[0].stride[slot])
        rescale_rows(reduction.rows, job.kind, strips, width)
        first += width


cdef class RescaleStep(ReducingStep):
    """`Backend.sum`, for the terms in KINDS."""

    cdef Rescaling kind

    def __init__(self, str term, out, tuple shape, operands):
        cdef Reduction reduction
        cdef Walk walks[2]
        read_reduction(&reduction, walks, "copy", out, out.shape, shape, operands)
        self.adopt(&reduction)
        self.kind = KINDS[term]

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job
        job.kind, job.reduction, job.count = self.kind, &self.reduction, positions(self.reduction.kept)
        bind(&self.reduction.operation, operands, job.data)
        # Nearly every row is settled by its sum of squares, so its length is no measure of the work.
        cdef int workers = workers_for(job.count, kRowsPerWorker)
        job.share = task_share(job.count, workers, 1)
        run_tasks(rescale_share, &job, ceil_div(job.count, job.share), workers)
        return 0

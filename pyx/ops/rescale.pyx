"""Finds the scale that keeps each row's squares or powers in range. See include/moments.h."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from convdrop._native.kernels cimport ceil_div
from convdrop._native.reduce cimport split_loops
from convdrop._native.rows cimport Rescaling, Rows, Strip, describe_rows, kRescaleCubes, kRescalePowers, kRescaleSquares, rescale_rows
from convdrop._native.runtime cimport run_tasks, workers_for
from convdrop._native.walk cimport Operation, Walk, kSlots, locate, positions, read_operation


cdef enum:
    kRowsPerWorker = 1 << 14


cdef struct Job:
    Rescaling kind
    Operation operation
    Walk kept
    Rows rows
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
        memcpy(data, job.operation.data, sizeof(data))
        locate(&job.kept, job.operation.slots, first, data, index)
        width = min(job.kept.size[0] - index[0], end - first) if job.kept.depth else 1
        for slot in range(job.operation.slots):
            strips[slot] = Strip(data[slot], job.kept.stride[0][slot])
        rescale_rows(&job.rows, job.kind, strips, width)
        first += width


def rescale(str term, out, tuple shape, operands):
    """`Backend.sum`, for the terms in KINDS."""
    cdef Job job
    cdef Walk summed
    job.kind = KINDS[term]
    read_operation(&job.operation, "copy", out.dtype, shape, out, operands)
    split_loops(&job.kept, &summed, &job.operation, out.shape, shape)
    describe_rows(&job.rows, &summed, 1, out.dtype.itemsize)
    job.count = positions(&job.kept)
    # Nearly every row is settled by its sum of squares, so its length is no measure of the work.
    cdef int workers = workers_for(job.count, kRowsPerWorker)
    job.share = job.count if workers == 1 else ceil_div(job.count, 4 * workers)
    with nogil:
        run_tasks(rescale_share, &job, ceil_div(job.count, job.share), workers)

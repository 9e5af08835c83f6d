"""Batch, group and instance norm of dense planes, and the gradients of layer norm. See kernels/ops/normalize.h."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convdrop._native.kernels cimport Kernels, ceil_div, kSumChunk, kSumLanes
from convdrop._native.memory cimport whole_lines
from convdrop._native.normalize_kernels cimport (
    Normalization, NormalizeKernels, NormalizeStrip, RowStrip, Runs, kBias, kByBias, kByWeight, kCotangent, kInput, kMean, kMostRows,
    kOut, kRoles, kScale, kWeight, normalize_kernels,
)
from convdrop._native.rows cimport place_probes
from convdrop._native.runtime cimport kernels_of, run_tasks, workers_for
from convdrop._native.step cimport Step


cdef enum:
    kElementsPerWorker = 1 << 14
    kStripBytes = 12 << 10  # of the input, so that a strip of it and of its cotangent stay in L1
    kFewestRows = 8  # threads share out whole rows, so with fewer of them the separate operators balance better
    kFoldedColumns = 64


cdef struct Job:
    Normalization normalization
    const NormalizeKernels* kernels
    NormalizeStrip kernel  # null for layer norm
    int64_t samples, rows, width, strips  # `rows` and `strips` are those of one sample
    # For layer norm.
    int64_t pitch
    char* lanes


cdef void run_strip(void* shared, int64_t task, int worker) noexcept nogil:
    cdef const Job* job = <Job*>shared
    cdef int64_t first = task % job.strips * job.width
    job.kernel(&job.normalization, RowStrip(task // job.strips, first, min(job.width, job.rows - first), job.width))


cdef void run_lanes(void* shared, int64_t task, int worker) noexcept nogil:
    """The rows of one chunk that belong to a few neighbouring lanes."""
    cdef const Job* job = <Job*>shared
    cdef int64_t chunk = task // job.strips, first = chunk * kSumChunk + task % job.strips * job.width
    cdef char* lanes = job.lanes + task * job.width * 2 * job.pitch
    cdef RowStrip strip
    memset(lanes, 0, job.width * 2 * job.pitch)
    while first < min(job.rows, (chunk + 1) * kSumChunk):
        strip = RowStrip(0, first, min(job.width, job.rows - first), kSumLanes)
        job.kernels.layer_backward(&job.normalization, strip, lanes, job.pitch)
        first += kSumLanes


cdef void fold_columns(void* shared, int64_t task, int worker) noexcept nogil:
    cdef const Job* job = <Job*>shared
    cdef int64_t first = task * kFoldedColumns, end = first + kFoldedColumns
    # The last vector overlaps the one before, so one task takes both.
    if end + kFoldedColumns > job.normalization.length:
        end = job.normalization.length
    job.kernels.fold_columns(&job.normalization, job.lanes, job.pitch, ceil_div(job.rows, kSumChunk), first, end)


cdef int64_t dense_length(operand, int first_axis) except -1:
    """How many elements the axes from one on span, or 0 unless they are row-major."""
    cdef tuple shape = operand.shape, strides = operand.strides
    cdef int64_t dense = 1
    cdef int axis
    for axis in range(len(shape) - 1, first_axis - 1, -1):
        if <int64_t>shape[axis] != 1 and <int64_t>strides[axis] != dense:
            return 0
        dense *= <int64_t>shape[axis]
    return dense


cdef class NormalizationStep(Step):
    cdef Job job
    cdef int roles[kRoles]  # of the step's operands, in their order
    cdef int count, workers
    cdef int64_t itemsize

    cdef int add(self, int role, operand, int sample, int row, int run) except -1:
        """`sample`, `row` and `run` are the operand's axes that those loops follow. With -1, it does not vary along that loop."""
        if operand is None:
            return 0
        cdef tuple strides = (*operand.strides, 0)
        cdef int64_t size = self.itemsize
        self.job.normalization.operands[role] = Runs(
            NULL, <int64_t>strides[sample] * size, <int64_t>strides[row] * size, <int64_t>strides[run] * size
        )
        self.roles[self.count] = role
        self.count += 1
        return 0

    cdef int add_moments(self, moments, int sample, int row) except -1:
        """The mean, the squares and the rescale, or the first two. Each has one value for a row."""
        for index, moment in enumerate(moments):
            self.add(kMean + index, moment, sample, row, -1)
        return 0

    cdef NormalizationStep cut(self, NormalizeStrip kernel):
        """Cuts the rows into strips for `kernel`. The operands must have been added."""
        cdef Job* job = &self.job
        cdef Normalization* normalization = &job.normalization
        cdef int64_t row_length = normalization.runs * normalization.length
        normalization.rows.itemsize, normalization.rows.depth = self.itemsize, 2
        normalization.rows.size[0], normalization.rows.stride[0] = normalization.length, self.itemsize
        normalization.rows.size[1], normalization.rows.stride[1] = normalization.runs, normalization.operands[kInput].run
        place_probes(&normalization.rows)
        self.workers = workers_for(job.samples * job.rows * row_length, kElementsPerWorker)
        job.kernel, job.width = kernel, max(1, min(kMostRows, kStripBytes // (row_length * self.itemsize)))
        job.strips = ceil_div(job.rows, job.width)
        return self

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        cdef int index
        for index in range(self.count):
            job.normalization.operands[self.roles[index]].data = operands[index]
        if job.kernel:
            run_tasks(run_strip, &job, job.samples * job.strips, self.workers)
            return 0
        job.lanes = scratch
        run_tasks(run_lanes, &job, ceil_div(job.rows, kSumChunk) * job.strips, self.workers)
        run_tasks(fold_columns, &job, max(1, job.normalization.length // kFoldedColumns), self.workers)
        return 0


cdef NormalizationStep start_step(x, tuple others, int first_axis, int64_t samples, int64_t rows, int64_t runs, double eps):
    """A step without its operands, or None if the separate operators would be as fast. A run is the axes from `first_axis` on."""
    cdef int64_t length = dense_length(x, first_axis)
    if length < kSumLanes or (samples * rows < kFewestRows and samples * rows * runs * length >= 4 * kElementsPerWorker):
        return None
    for operand in others:
        if operand is not None and not dense_length(operand, first_axis):
            return None
    cdef const Kernels* kernels = kernels_of(x.dtype)
    cdef NormalizationStep step = NormalizationStep.__new__(NormalizationStep)
    step.itemsize, step.job.kernels, step.job.samples, step.job.rows = kernels.itemsize, normalize_kernels(kernels), samples, rows
    step.job.normalization.runs, step.job.normalization.length, step.job.normalization.eps = runs, length, eps
    return step


def batch_norm(out, x, moments, affine, eps, bint measures):
    """Prepares `Backend.batch_norm`."""
    cdef int64_t samples = x.shape[0], channels = x.shape[1]
    # With the moments given, each sample is a task of its own, and memory is read in its order.
    cdef int sample = -1 if measures else 0
    cdef NormalizationStep step = start_step(x, (out,), 2, 1 if measures else samples, channels, samples if measures else 1, eps)
    if step is None:
        return None
    step.add(kOut, out, sample, 1, 0)
    step.add(kInput, x, sample, 1, 0)
    step.add_moments(moments, -1, 0)
    step.add(kWeight, affine[0], -1, 0, -1)
    step.add(kBias, affine[1], -1, 0, -1)
    return step.cut(step.job.kernels.standardize if measures else step.job.kernels.normalize)


cdef NormalizationStep start_by_channel(gradients, cotangent, x, double eps):
    cdef NormalizationStep step = start_step(x, (gradients[0], cotangent), 2, 1, x.shape[1], x.shape[0], eps)
    if step is not None:
        step.add(kOut, gradients[0], -1, 1, 0)
        step.add(kByWeight, gradients[1], -1, 0, -1)
        step.add(kByBias, gradients[2], -1, 0, -1)
        step.add(kCotangent, cotangent, -1, 1, 0)
        step.add(kInput, x, -1, 1, 0)
    return step


def batch_norm_backward(gradients, cotangent, x, moments, weight, eps):
    """Prepares `Backend.batch_norm_backward`."""
    cdef NormalizationStep step = start_by_channel(gradients, cotangent, x, eps)
    if step is None:
        return None
    step.add_moments(moments, -1, 0)
    step.add(kWeight, weight, -1, 0, -1)
    return step.cut(step.job.kernels.standardize_backward)


def normalize_backward(gradients, cotangent, x, mean, scale):
    """Prepares `Backend.normalize_backward`."""
    cdef NormalizationStep step = start_by_channel(gradients, cotangent, x, 0)
    if step is None:
        return None
    step.add(kMean, mean, -1, 0, -1)
    step.add(kScale, scale, -1, 0, -1)
    return step.cut(step.job.kernels.normalize_backward)


def group_norm(out, x, moments, affine, eps):
    """Prepares `Backend.group_norm`."""
    cdef NormalizationStep step = start_step(x, (out,), 3, x.shape[0], x.shape[1], x.shape[2], eps)
    if step is None:
        return None
    step.add(kOut, out, 0, 1, 2)
    step.add(kInput, x, 0, 1, 2)
    step.add_moments(moments, 0, 1)
    step.add(kWeight, affine[0], -1, 0, 1)
    step.add(kBias, affine[1], -1, 0, 1)
    return step.cut(step.job.kernels.standardize)


def group_norm_backward(gradients, cotangent, x, moments, weight, bint is_affine, eps):
    """Prepares `Backend.group_norm_backward`."""
    cdef NormalizationStep step = start_step(x, (gradients[0], cotangent), 3, x.shape[0], x.shape[1], x.shape[2], eps)
    if step is None or x.shape[2] > kSumChunk:
        return None
    step.job.normalization.by_run = is_affine and x.shape[2] > 1
    step.add(kOut, gradients[0], 0, 1, 2)
    step.add(kByWeight, gradients[1], 0, 1, 2)
    step.add(kByBias, gradients[2], 0, 1, 2)
    step.add(kCotangent, cotangent, 0, 1, 2)
    step.add(kInput, x, 0, 1, 2)
    step.add_moments(moments, 0, 1)
    step.add(kWeight, weight, -1, 0, 1)
    return step.cut(step.job.kernels.standardize_backward)


def layer_norm_backward(gradients, cotangent, x, weight, eps):
    """Prepares `Backend.layer_norm_backward`."""
    cdef NormalizationStep step = start_step(x, (gradients[0], cotangent), 1, 1, x.shape[0], 1, eps)
    # With few rows, the lanes would be most of the work.
    if step is None or weight is None or x.shape[0] < kSumLanes:
        return None
    for vector in (weight, *gradients[1:]):
        if vector is not None and not dense_length(vector, 0):
            return None
    step.add(kOut, gradients[0], -1, 0, -1)
    step.add(kByWeight, gradients[1], -1, -1, -1)
    step.add(kByBias, gradients[2], -1, -1, -1)
    step.add(kCotangent, cotangent, -1, 0, -1)
    step.add(kInput, x, -1, 0, -1)
    step.add(kWeight, weight, -1, -1, -1)
    step.cut(NULL)
    cdef Job* job = &step.job
    cdef int64_t chunks = ceil_div(job.rows, kSumChunk)
    job.pitch, job.width = whole_lines(job.normalization.length * step.itemsize), kMostRows
    while job.width > 1 and (2 * job.width * job.pitch > kStripBytes or chunks * kSumLanes < 2 * step.workers * job.width):
        job.width //= 2
    job.strips = kSumLanes // job.width
    step.scratch_bytes = chunks * kSumLanes * 2 * job.pitch
    return step

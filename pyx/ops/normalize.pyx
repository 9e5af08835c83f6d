"""Batch normalisation of dense planes, a few channels at a time, so that all passes but the first find them in the cache.

It runs the operators of _ops/normalize.py in the same order.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from convdrop._native.elementwise_kernels cimport Box, elementwise_kernels, kShortestRow
from convdrop._native.kernels cimport Kernels, ceil_div, kSumChunk, kSumLanes
from convdrop._native.pairwise cimport Tree, merge_trees, start_tree
from convdrop._native.reduce cimport add_chunks
from convdrop._native.rows cimport Rows, PerRow, kRescaleCubes, place_probes, rescale_rows, take_means
from convdrop._native.runtime cimport kernels_of, run_tasks, workers_for
from convdrop._native.step cimport Step
from convdrop._native.sum_kernels cimport sum_kernels
from convdrop._native.walk cimport Operation, Walk, evaluate, extend, kSlots, operator_index, positions, store_number


cdef enum:
    kTaskElements = 1 << 15
    kFewestChannels = 8  # threads share out whole channels, so with fewer of them the separate operators balance better


cdef enum:
    # The operands of both passes. `kOut` is the result or the input's gradient.
    kOut, kCotangent, kX, kMean, kSquares, kRescale, kWeight, kBias, kByWeight, kByBias, kRoles


cdef struct PerChannel:
    # One number for each channel of a task.
    char values[kShortestRow * 8]


cdef struct Channels:
    # An operand, with strides in bytes. One that is the same all over a channel has no `sample` or `element` stride.
    char* data  # null if it is not given
    int64_t sample, channel, element


cdef struct Job:
    const Kernels* kernels
    int64_t samples, channels, plane, block
    Channels operands[kRoles]
    Rows rows  # of `x`: each channel is one
    PerChannel count, minus_count, eps
    bint measures


cdef struct Portion:
    const Job* job
    int64_t first, count


cdef int ADD = operator_index("add"), MUL = operator_index("mul"), DIV = operator_index("div"), RSQRT = operator_index("rsqrt")
cdef int COPY = operator_index("copy"), SQUARE = operator_index("centered_square"), PRODUCT = operator_index("centered_product")
cdef int INVERSE_DEVIATION = operator_index("inverse_deviation")
cdef int NORMALIZE = operator_index("normalize"), BACKWARD = operator_index("normalize_backward")


cdef PerChannel apply_to(const Portion* task, int operator, int count, const PerChannel** operands) noexcept nogil:
    cdef PerChannel result
    cdef Box box
    cdef int slot
    box.size[0], box.size[1], box.size[2] = kShortestRow, 1, 1
    for slot in range(1 + count):
        box.data[slot] = <char*>(operands[slot - 1] if slot else &result)
        box.stride[slot][0], box.stride[slot][1], box.stride[slot][2] = task.job.kernels.itemsize, 0, 0
    elementwise_kernels(task.job.kernels).operators[operator](&box)
    return result


cdef PerChannel apply(const Portion* task, int operator, PerChannel a, PerChannel b) noexcept nogil:
    cdef const PerChannel* operands[2]
    operands[0], operands[1] = &a, &b
    return apply_to(task, operator, 2, operands)


cdef PerChannel read(const Portion* task, Channels vector) noexcept nogil:
    """Zeros if there is no vector."""
    cdef PerChannel numbers
    cdef int64_t index, size = task.job.kernels.itemsize
    memset(&numbers, 0, sizeof(numbers))
    for index in range(task.count if vector.data else 0):
        memcpy(numbers.values + index * size, vector.data + (task.first + index) * vector.channel, size)
    return numbers


cdef void write(const Portion* task, Channels vector, PerChannel numbers) noexcept nogil:
    cdef int64_t index, size = task.job.kernels.itemsize
    for index in range(task.count if vector.data else 0):
        memcpy(vector.data + (task.first + index) * vector.channel, numbers.values + index * size, size)


cdef inline Channels part(const Portion* task, Channels planes) noexcept nogil:
    planes.data += task.first * planes.channel
    return planes


cdef inline Channels spread(const Portion* task, PerChannel* numbers) noexcept nogil:
    return Channels(&numbers.values[0], 0, task.job.kernels.itemsize, 0)


cdef void lay_out(
    const Portion* task, Operation* operation, Walk* walk, char** data, int64_t channels, int slots, const Channels* operands
) noexcept nogil:
    cdef int64_t strides[3][kSlots]
    cdef int slot
    operation.slots, walk.depth = slots, 0
    for slot in range(slots):
        data[slot], operation.itemsize[slot] = operands[slot].data, task.job.kernels.itemsize
        strides[0][slot], strides[1][slot], strides[2][slot] = operands[slot].element, operands[slot].channel, operands[slot].sample
    extend(walk, slots, task.job.plane, strides[0])
    extend(walk, slots, channels, strides[1])
    extend(walk, slots, task.job.samples, strides[2])


cdef void assign(const Portion* task, int operator, int slots, const Channels* operands) noexcept nogil:
    """The first operand takes the operator's values."""
    cdef const Job* job = task.job
    cdef char* data[kSlots]
    cdef Operation operation
    cdef Walk walk
    lay_out(task, &operation, &walk, data, task.count, slots, operands)
    operation.kernel, operation.sums = elementwise_kernels(job.kernels).operators[operator], False
    # Reading the next task's operands during these writes keeps the memory busy both ways.
    cdef Channels x = job.operands[kX], c = job.operands[kCotangent]
    operation.prefetch[0] = <size_t>x.data + (task.first + task.count) * x.channel - <size_t>operands[0].data
    operation.prefetch[1] = operation.prefetch[0] + (<size_t>c.data - <size_t>x.data if c.data else 0)
    evaluate(&operation, &walk, data, 0, positions(&walk))


cdef PerChannel total(const Portion* task, int term, int count, const Channels* terms) noexcept nogil:
    """Each channel's sum of an operator of `count` operands."""
    cdef const Kernels* kernels = task.job.kernels
    cdef int64_t length = task.job.samples * task.job.plane
    cdef int64_t tree_slots[64]
    cdef int slot
    cdef char* data[kSlots]
    cdef Operation operation
    cdef Walk walk
    cdef Tree tree
    cdef PerChannel sums
    memset(&sums, 0, sizeof(sums))
    cdef Channels operands[kSlots]
    operands[0] = spread(task, &sums)
    memcpy(&operands[1], terms, count * sizeof(Channels))
    lay_out(task, &operation, &walk, data, 1, 1 + count, operands)
    operation.kernel, operation.sums = sum_kernels(kernels).terms[term].add, True
    for _ in range(task.count):
        start_tree(&tree, kernels, <char*>tree_slots, sizeof(int64_t), 1)
        add_chunks(&tree, &operation, &walk, data, length, 0, ceil_div(length, kSumChunk))
        memcpy(data[0], merge_trees(&tree, 1), kernels.itemsize)
        for slot in range(1 + count):
            data[slot] += operands[slot].channel
    return sums


cdef PerChannel inverse_deviation(const Portion* task, PerChannel squares, PerChannel rescale) noexcept nogil:
    cdef const PerChannel* operands[4]
    operands[0], operands[1], operands[2], operands[3] = &squares, &task.job.count, &task.job.eps, &rescale
    return apply_to(task, INVERSE_DEVIATION, 4, operands)


cdef PerChannel weighted(const Portion* task, PerChannel inverse) noexcept nogil:
    cdef Channels weight = task.job.operands[kWeight]
    return apply(task, MUL, inverse, read(task, weight)) if weight.data else inverse


cdef PerChannel measure(const Portion* task, Channels x, PerChannel* mean) noexcept nogil:
    """Writes the moments, and returns what the distances from the mean are multiplied by."""
    cdef const Job* job = task.job
    cdef int64_t itemsize = job.kernels.itemsize
    cdef Channels operands[2]
    cdef PerChannel squares, rescale
    operands[0], operands[1] = x, spread(task, mean)
    mean[0] = total(task, COPY, 1, operands)
    take_means(&job.rows, mean.values, PerRow(x.data, x.channel), task.count)
    squares = total(task, SQUARE, 2, operands)
    memset(&rescale, 0, sizeof(rescale))
    cdef PerRow[5] strips = [
        PerRow(<char*>&rescale, itemsize), PerRow(x.data, x.channel), PerRow(<char*>mean, itemsize), PerRow(<char*>&squares, itemsize),
        PerRow(<char*>&job.eps, 0),
    ]
    rescale_rows(&job.rows, kRescaleCubes, strips, task.count)
    write(task, job.operands[kMean], mean[0])
    write(task, job.operands[kSquares], squares)
    write(task, job.operands[kRescale], rescale)
    return apply(task, MUL, weighted(task, inverse_deviation(task, squares, rescale)), rescale)


cdef void forward_task(void* shared, int64_t index, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Portion task = Portion(job, index * job.block, min(job.block, job.channels - index * job.block))
    cdef Channels x = part(&task, job.operands[kX])
    cdef PerChannel mean, variance, scale, shift = read(&task, job.operands[kBias])
    if job.measures:
        scale = measure(&task, x, &mean)
    else:
        mean, variance = read(&task, job.operands[kMean]), read(&task, job.operands[kSquares])
        scale = weighted(&task, apply(&task, RSQRT, apply(&task, ADD, variance, job.eps), variance))
    cdef Channels operands[5]
    operands[0], operands[1] = part(&task, job.operands[kOut]), x
    operands[2], operands[3], operands[4] = spread(&task, &mean), spread(&task, &scale), spread(&task, &shift)
    assign(&task, NORMALIZE, 5, operands)


cdef void backward_task(void* shared, int64_t index, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Portion task = Portion(job, index * job.block, min(job.block, job.channels - index * job.block))
    cdef Channels x = part(&task, job.operands[kX]), c = part(&task, job.operands[kCotangent])
    cdef PerChannel mean = read(&task, job.operands[kMean]), rescale = read(&task, job.operands[kRescale])
    cdef PerChannel inverse = inverse_deviation(&task, read(&task, job.operands[kSquares]), rescale)
    cdef Channels terms[4]
    terms[0], terms[1], terms[2], terms[3] = c, x, spread(&task, &mean), spread(&task, &rescale)
    cdef PerChannel centered = total(&task, PRODUCT, 4, terms), plain = total(&task, COPY, 1, terms)
    write(&task, job.operands[kByWeight], apply(&task, MUL, centered, inverse))
    write(&task, job.operands[kByBias], plain)
    if not job.operands[kOut].data:
        return
    cdef PerChannel scale = weighted(&task, inverse)
    cdef PerChannel shift = apply(&task, DIV, apply(&task, MUL, plain, scale), job.minus_count)
    cdef PerChannel slope = apply(&task, DIV, apply(&task, MUL, centered, scale), job.minus_count)
    slope = apply(&task, MUL, apply(&task, MUL, slope, rescale), apply(&task, MUL, inverse, inverse))
    scale, shift = apply(&task, MUL, scale, rescale), apply(&task, MUL, shift, rescale)
    cdef Channels operands[8]
    operands[0], operands[1], operands[2], operands[3] = part(&task, job.operands[kOut]), c, spread(&task, &scale), x
    operands[4], operands[5], operands[6], operands[7] = terms[2], spread(&task, &slope), spread(&task, &shift), terms[3]
    assign(&task, BACKWARD, 8, operands)


cdef int set_number(PerChannel* numbers, value, dtype) except -1:
    cdef int index, size = dtype.itemsize
    store_number(numbers.values, value, dtype)
    for index in range(1, kShortestRow):
        memcpy(numbers.values + index * size, numbers.values, size)
    return 0


cdef bint has_dense_planes(operand) except -1:
    cdef tuple shape = operand.shape, strides = operand.strides
    cdef int64_t dense = 1
    cdef int axis
    for axis in range(len(shape) - 1, 1, -1):
        if <int64_t>shape[axis] != 1 and <int64_t>strides[axis] != dense:
            return False
        dense *= <int64_t>shape[axis]
    return True


cdef class BatchNormStep(Step):
    """Either pass. `forward` and `backward` make one."""

    cdef Job job
    cdef int roles[kRoles]  # of the step's operands, in their order
    cdef int count

    cdef int add(self, int role, operand) except -1:
        if operand is None:
            return 0
        cdef tuple strides = operand.strides
        cdef int64_t itemsize = self.job.kernels.itemsize
        cdef Channels* channels = &self.job.operands[role]
        if role in (kOut, kCotangent, kX):
            channels.sample, channels.channel = <int64_t>strides[0] * itemsize, <int64_t>strides[1] * itemsize
            channels.element = itemsize
        else:
            channels.channel = <int64_t>strides[0] * itemsize
        self.roles[self.count] = role
        self.count += 1
        return 0

    cdef int run(self, char** operands, char* scratch) except -1 nogil:
        cdef Job job = self.job
        cdef int index, workers = workers_for(job.samples * job.plane * job.channels, kTaskElements)
        for index in range(self.count):
            job.operands[self.roles[index]].data = operands[index]
        run_tasks(backward_task if job.operands[kCotangent].data else forward_task, &job, ceil_div(job.channels, job.block), workers)
        return 0


cdef BatchNormStep start_step(x, out, cotangent, eps):
    """A step without its operands, or None if the separate operators would be as fast on these layouts."""
    cdef tuple shape = x.shape
    cdef int64_t size, samples = shape[0], channels = shape[1], plane = 1
    for size in shape[2:]:
        plane *= size
    cdef int64_t length = samples * plane
    if plane < kSumLanes or (channels < kFewestChannels and length * channels >= 2 * kTaskElements):
        return None
    if not (has_dense_planes(x) and (out is None or has_dense_planes(out)) and (cotangent is None or has_dense_planes(cotangent))):
        return None
    cdef BatchNormStep step = BatchNormStep.__new__(BatchNormStep)
    cdef Job* job = &step.job
    dtype = x.dtype
    job.kernels, job.block = kernels_of(dtype), max(1, min(kShortestRow, kTaskElements // length))
    job.samples, job.channels, job.plane = samples, channels, plane
    job.rows.itemsize, job.rows.depth = job.kernels.itemsize, 2
    job.rows.size[0], job.rows.stride[0] = plane, job.kernels.itemsize
    job.rows.size[1], job.rows.stride[1] = samples, <int64_t>x.strides[0] * job.kernels.itemsize
    place_probes(&job.rows)
    set_number(&job.count, length, dtype)
    set_number(&job.minus_count, -length, dtype)
    set_number(&job.eps, eps, dtype)
    return step


def forward(out, x, moments, affine, eps, bint measures):
    """Prepares `Backend.batch_norm`."""
    cdef BatchNormStep step = start_step(x, out, None, eps)
    cdef int index
    if step is not None:
        step.job.measures = measures
        step.add(kOut, out)
        step.add(kX, x)
        for index in range(len(moments)):
            step.add(kMean + index, moments[index])
        step.add(kWeight, affine[0])
        step.add(kBias, affine[1])
    return step


def backward(gradients, cotangent, x, moments, weight, eps):
    """Prepares `Backend.batch_norm_backward`."""
    cdef BatchNormStep step = start_step(x, gradients[0], cotangent, eps)
    cdef int index
    if step is not None:
        step.add(kOut, gradients[0])
        step.add(kByWeight, gradients[1])
        step.add(kByBias, gradients[2])
        step.add(kCotangent, cotangent)
        step.add(kX, x)
        for index in range(len(moments)):
            step.add(kMean + index, moments[index])
        step.add(kWeight, weight)
    return step

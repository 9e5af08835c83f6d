"""Batch normalisation of dense planes, a few channels at a time, so that all passes but the first find them in the cache.

It runs the operators of _ops/normalize.py in the same order.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from convdrop._native.elementwise_kernels cimport Box, elementwise_kernels, kShortestRow
from convdrop._native.kernels cimport Kernels, ceil_div, kSumChunk, kSumLanes
from convdrop._native.pairwise cimport Tree, merge_trees, plant
from convdrop._native.reduce cimport add_chunks
from convdrop._native.rows cimport Rows, Strip, kRescaleCubes, place_probes, rescale_rows, take_means
from convdrop._native.runtime cimport kernels_of, run_tasks, workers_for
from convdrop._native.sum_kernels cimport sum_kernels
from convdrop._native.walk cimport Operation, Walk, evaluate, extend, kSlots, operator_index, positions, store_number


cdef enum:
    kTaskElements = 1 << 15


cdef struct Row:
    # One number for each channel of a task.
    char values[kShortestRow * 8]


cdef struct Channels:
    # An operand, with strides in bytes. One that is the same all over a channel has no `sample` or `element` stride.
    char* data
    int64_t sample, channel, element


cdef struct Job:
    const Kernels* kernels
    int64_t samples, channels, plane, block
    Channels out, cotangent, x, mean, squares, rescale, weight, bias, by_weight, by_bias
    Rows rows  # of `x`: each channel is one
    Row count, minus_count, eps
    bint measures


cdef struct Task:
    const Job* job
    int64_t first, count


cdef int ADD = operator_index("add"), MUL = operator_index("mul"), DIV = operator_index("div"), RSQRT = operator_index("rsqrt")
cdef int COPY = operator_index("copy"), SQUARE = operator_index("centered_square"), PRODUCT = operator_index("centered_product")
cdef int INVERSE_DEVIATION = operator_index("inverse_deviation")
cdef int NORMALIZE = operator_index("normalize"), BACKWARD = operator_index("normalize_backward")


cdef Row apply_to(const Task* task, int operator, int count, const Row** operands) noexcept nogil:
    cdef Row result
    cdef Box box
    cdef int slot
    box.size[0], box.size[1], box.size[2] = kShortestRow, 1, 1
    for slot in range(1 + count):
        box.data[slot] = <char*>(operands[slot - 1] if slot else &result)
        box.stride[slot][0], box.stride[slot][1], box.stride[slot][2] = task.job.kernels.itemsize, 0, 0
    elementwise_kernels(task.job.kernels).operators[operator](&box)
    return result


cdef Row apply(const Task* task, int operator, Row a, Row b) noexcept nogil:
    cdef const Row* operands[2]
    operands[0], operands[1] = &a, &b
    return apply_to(task, operator, 2, operands)


cdef Row read(const Task* task, Channels vector) noexcept nogil:
    """Zeros if there is no vector."""
    cdef Row row
    cdef int64_t index, size = task.job.kernels.itemsize
    memset(&row, 0, sizeof(row))
    for index in range(task.count if vector.data else 0):
        memcpy(row.values + index * size, vector.data + (task.first + index) * vector.channel, size)
    return row


cdef void write(const Task* task, Channels vector, Row row) noexcept nogil:
    cdef int64_t index, size = task.job.kernels.itemsize
    for index in range(task.count if vector.data else 0):
        memcpy(vector.data + (task.first + index) * vector.channel, row.values + index * size, size)


cdef inline Channels part(const Task* task, Channels planes) noexcept nogil:
    planes.data += task.first * planes.channel
    return planes


cdef inline Channels spread(const Task* task, Row* row) noexcept nogil:
    return Channels(&row.values[0], 0, task.job.kernels.itemsize, 0)


cdef void lay_out(const Task* task, Operation* operation, Walk* walk, int64_t channels, int slots, const Channels* operands) noexcept nogil:
    cdef int64_t strides[3][kSlots]
    cdef int slot
    operation.slots, walk.depth = slots, 0
    for slot in range(slots):
        operation.data[slot], operation.itemsize[slot] = operands[slot].data, task.job.kernels.itemsize
        strides[0][slot], strides[1][slot], strides[2][slot] = operands[slot].element, operands[slot].channel, operands[slot].sample
    extend(walk, slots, task.job.plane, strides[0])
    extend(walk, slots, channels, strides[1])
    extend(walk, slots, task.job.samples, strides[2])


cdef void assign(const Task* task, int operator, int slots, const Channels* operands) noexcept nogil:
    """The first operand takes the operator's values."""
    cdef const Job* job = task.job
    cdef Operation operation
    cdef Walk walk
    lay_out(task, &operation, &walk, task.count, slots, operands)
    operation.kernel, operation.sums = elementwise_kernels(job.kernels).operators[operator], False
    # Reading the next task's operands during these writes keeps the memory busy both ways.
    operation.ahead[0] = <size_t>job.x.data + (task.first + task.count) * job.x.channel - <size_t>operands[0].data
    operation.ahead[1] = operation.ahead[0] + (<size_t>job.cotangent.data - <size_t>job.x.data if job.cotangent.data else 0)
    evaluate(&operation, &walk, operation.data, 0, positions(&walk))


cdef Row total(const Task* task, int term, int count, const Channels* terms) noexcept nogil:
    """Each channel's sum of an operator of `count` operands."""
    cdef const Kernels* kernels = task.job.kernels
    cdef int64_t length = task.job.samples * task.job.plane
    cdef int64_t tree_slots[64]
    cdef int slot
    cdef Operation operation
    cdef Walk walk
    cdef Tree tree
    cdef Row sums
    memset(&sums, 0, sizeof(sums))
    cdef Channels operands[kSlots]
    operands[0] = spread(task, &sums)
    memcpy(&operands[1], terms, count * sizeof(Channels))
    lay_out(task, &operation, &walk, 1, 1 + count, operands)
    operation.kernel, operation.sums = sum_kernels(kernels).add_terms[term], True
    for _ in range(task.count):
        plant(&tree, kernels, <char*>tree_slots, sizeof(int64_t), 1)
        add_chunks(&tree, &operation, &walk, operation.data, length, 0, ceil_div(length, kSumChunk))
        memcpy(operation.data[0], merge_trees(&tree, 1), kernels.itemsize)
        for slot in range(1 + count):
            operation.data[slot] += operands[slot].channel
    return sums


cdef Row inverse_deviation(const Task* task, Row squares, Row rescale) noexcept nogil:
    cdef const Row* operands[4]
    operands[0], operands[1], operands[2], operands[3] = &squares, &task.job.count, &task.job.eps, &rescale
    return apply_to(task, INVERSE_DEVIATION, 4, operands)


cdef Row weighted(const Task* task, Row inverse) noexcept nogil:
    return apply(task, MUL, inverse, read(task, task.job.weight)) if task.job.weight.data else inverse


cdef Row measure(const Task* task, Channels x, Row* mean) noexcept nogil:
    """Writes the moments, and returns what the distances from the mean are multiplied by."""
    cdef const Job* job = task.job
    cdef int64_t itemsize = job.kernels.itemsize
    cdef Channels[2] operands = [x, spread(task, mean)]
    cdef Row squares, rescale
    mean[0] = total(task, COPY, 1, operands)
    take_means(&job.rows, mean.values, Strip(x.data, x.channel), task.count)
    squares = total(task, SQUARE, 2, operands)
    memset(&rescale, 0, sizeof(rescale))
    cdef Strip[5] strips = [
        Strip(<char*>&rescale, itemsize), Strip(x.data, x.channel), Strip(<char*>mean, itemsize), Strip(<char*>&squares, itemsize),
        Strip(<char*>&job.eps, 0),
    ]
    rescale_rows(&job.rows, kRescaleCubes, strips, task.count)
    write(task, job.mean, mean[0])
    write(task, job.squares, squares)
    write(task, job.rescale, rescale)
    return apply(task, MUL, weighted(task, inverse_deviation(task, squares, rescale)), rescale)


cdef void forward_task(void* shared, int64_t index, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Task task = Task(job, index * job.block, min(job.block, job.channels - index * job.block))
    cdef Channels x = part(&task, job.x)
    cdef Row mean, variance, scale, shift = read(&task, job.bias)
    if job.measures:
        scale = measure(&task, x, &mean)
    else:
        mean, variance = read(&task, job.mean), read(&task, job.squares)
        scale = weighted(&task, apply(&task, RSQRT, apply(&task, ADD, variance, job.eps), variance))
    cdef Channels[5] operands = [part(&task, job.out), x, spread(&task, &mean), spread(&task, &scale), spread(&task, &shift)]
    assign(&task, NORMALIZE, 5, operands)


cdef void backward_task(void* shared, int64_t index, int worker) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Task task = Task(job, index * job.block, min(job.block, job.channels - index * job.block))
    cdef Channels x = part(&task, job.x), c = part(&task, job.cotangent)
    cdef Row mean = read(&task, job.mean), rescale = read(&task, job.rescale)
    cdef Row inverse = inverse_deviation(&task, read(&task, job.squares), rescale)
    cdef Channels[4] terms = [c, x, spread(&task, &mean), spread(&task, &rescale)]
    cdef Row centered = total(&task, PRODUCT, 4, terms), plain = total(&task, COPY, 1, terms)
    write(&task, job.by_weight, apply(&task, MUL, centered, inverse))
    write(&task, job.by_bias, plain)
    if not job.out.data:
        return
    cdef Row scale = weighted(&task, inverse)
    cdef Row shift = apply(&task, DIV, apply(&task, MUL, plain, scale), job.minus_count)
    cdef Row slope = apply(&task, DIV, apply(&task, MUL, centered, scale), job.minus_count)
    slope = apply(&task, MUL, apply(&task, MUL, slope, rescale), apply(&task, MUL, inverse, inverse))
    scale, shift = apply(&task, MUL, scale, rescale), apply(&task, MUL, shift, rescale)
    cdef Channels[8] operands = [
        part(&task, job.out), c, spread(&task, &scale), x, terms[2], spread(&task, &slope), spread(&task, &shift), terms[3]
    ]
    assign(&task, BACKWARD, 8, operands)


cdef bint read_planes(Channels* planes, operand) except -1:
    """False unless each plane is dense."""
    planes.data = NULL
    if operand is None:
        return True
    cdef tuple shape = operand.shape, strides = operand.strides
    cdef int64_t itemsize = operand.dtype.itemsize, dense = 1
    cdef int axis
    planes[0] = Channels(<char*><size_t>operand.address, <int64_t>strides[0] * itemsize, <int64_t>strides[1] * itemsize, itemsize)
    for axis in range(len(shape) - 1, 1, -1):
        if <int64_t>shape[axis] != 1 and <int64_t>strides[axis] != dense:
            return False
        dense *= <int64_t>shape[axis]
    return True


cdef Channels vector_of(operand) except *:
    if operand is None:
        return Channels(NULL, 0, 0, 0)
    return Channels(<char*><size_t>operand.address, 0, <int64_t>operand.strides[0] * <int64_t>operand.dtype.itemsize, 0)


cdef int set_number(Row* row, value, dtype) except -1:
    cdef int index, size = dtype.itemsize
    store_number(row.values, value, dtype)
    for index in range(1, kShortestRow):
        memcpy(row.values + index * size, row.values, size)
    return 0


cdef bint run(Job* job, out, cotangent, x, moments, weight, eps) except -1:
    cdef tuple shape = x.shape
    cdef int64_t size
    job.samples, job.channels, job.plane = shape[0], shape[1], 1
    for size in shape[2:]:
        job.plane *= size
    cdef int64_t length = job.samples * job.plane
    cdef int workers = workers_for(length * job.channels, kTaskElements)
    if job.plane < kSumLanes or (workers > 1 and job.channels < 4 * workers):
        return False
    if not (read_planes(&job.x, x) and read_planes(&job.cotangent, cotangent) and read_planes(&job.out, out)):
        return False
    job.kernels, job.block = kernels_of(x.dtype), max(1, min(kShortestRow, kTaskElements // length))
    job.mean, job.squares, job.weight = vector_of(moments[0]), vector_of(moments[1]), vector_of(weight)
    job.rescale = vector_of(moments[2] if len(moments) > 2 else None)
    job.rows.itemsize, job.rows.depth = job.kernels.itemsize, 2
    job.rows.size[0], job.rows.stride[0], job.rows.size[1], job.rows.stride[1] = job.plane, job.x.element, job.samples, job.x.sample
    place_probes(&job.rows)
    set_number(&job.count, length, x.dtype)
    set_number(&job.minus_count, -length, x.dtype)
    set_number(&job.eps, eps, x.dtype)
    with nogil:
        run_tasks(backward_task if job.cotangent.data else forward_task, job, ceil_div(job.channels, job.block), workers)
    return True


def forward(out, x, moments, affine, eps, bint measures):
    """`Backend.batch_norm`."""
    cdef Job job
    weight, bias = affine
    job.bias, job.measures = vector_of(bias), measures
    return run(&job, out, None, x, moments, weight, eps)


def backward(gradients, cotangent, x, moments, weight, eps):
    """`Backend.batch_norm_backward`."""
    cdef Job job
    by_input, by_weight, by_bias = gradients
    job.by_weight, job.by_bias = vector_of(by_weight), vector_of(by_bias)
    return run(&job, by_input, cotangent, x, moments, weight, eps)

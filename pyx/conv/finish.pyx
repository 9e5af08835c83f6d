"""Applies a chain to the outputs of one task of a convolution, while they are in the cache. See _backend/cpu/finish.py."""

from libc.stdint cimport int64_t

from convdrop._native.chain cimport ChainBox, kMostChainOperands, kMostLinks, read_chain, run_chain
from convdrop._native.epilogue cimport kClamp, kIdentity, kLeak, kRelu, kWidestVector
from convdrop._native.igemm_kernels cimport igemm_kernels
from convdrop._native.runtime cimport kernels_for
from convdrop._native.strided cimport kChannel, kGroup
from convdrop._native.walk cimport Level, store_number

MOST_LINKS, MOST_ARRAYS = kMostLinks, kMostChainOperands


cdef enum:
    kAllChannels = kOutputAxes - 1  # the axis that joins the groups and their channels


cdef dict activations = {None: kIdentity, "relu": kRelu, "clamp": kClamp, "leak": kLeak}


cdef int fill_vector(char* vector, number, dtype) except -1:
    cdef int at
    store_number(vector, number, dtype)
    cdef int size = dtype.itemsize
    for at in range(size, kWidestVector):
        vector[at] = vector[at - size]
    return 0


cdef class Finisher:
    """The native form of a FinishPlan."""

    def __init__(self, plan, int64_t out_channels, dtype):
        cdef Finish* finish = &self.finish
        cdef int index
        stages = plan.epilogue
        finish.kernels, finish.out_channels = kernels_for(dtype.itemsize), out_channels
        finish.strides, finish.order, finish.has_epilogue = self.strides, self.order, stages.links > 0
        finish.epilogue.normalizes, finish.epilogue.activation = bool(stages.affine), activations[stages.activation]
        for index, operand in enumerate(stages.affine):
            self.affine_array[index] = operand.place if isinstance(operand, tuple) else -1
            if self.affine_array[index] < 0:
                fill_vector(self.numbers[index], operand, dtype)
                finish.epilogue.affine[index] = self.numbers[index]
            else:
                finish.epilogue.varies[index] = -1
        for index, number in enumerate(stages.limits):
            fill_vector(finish.epilogue.limits[index], number, dtype)
        finish.epilogue.adds_residual = stages.residual is not None
        self.residual_array, self.first_rest_array = stages.residual or 0, stages.arrays
        if plan.rest:
            read_chain(&self.rest, plan.rest, dtype)
            finish.rest = &self.rest
        for index, stride in enumerate(plan.strides):
            self.strides[index] = stride
        self.order = plan.order

    cdef void bind(self, Finish* finish, char* out, char** arrays) noexcept nogil:
        cdef int index
        finish[0] = self.finish
        finish.out, finish.arrays = out, arrays + self.first_rest_array
        for index in range(3):
            if finish.epilogue.varies[index]:
                finish.epilogue.affine[index] = arrays[self.affine_array[index]]
        if finish.epilogue.adds_residual:
            finish.epilogue.residual = <size_t>arrays[self.residual_array] - <size_t>out


cdef void list_loops(const Finish* finish, const int64_t* sizes, int slots, bint keeps_channels, Level* loops) noexcept nogil:
    """Fills kOutputAxes loops in the output's order, and joins those that continue each other."""
    cdef int level, slot, axis, depth = 0
    cdef bint continues
    for level in range(kOutputAxes):
        axis = finish.order[level]
        if sizes[axis] == 1 or (axis == kAllChannels and not keeps_channels):
            continue
        continues = depth > 0
        for slot in range(slots):
            loops[depth].stride[slot] = finish.strides[slot * kOutputAxes + axis]
            continues = continues and loops[depth].stride[slot] == loops[depth - 1].stride[slot] * loops[depth - 1].size
        if continues:
            loops[depth - 1].size *= sizes[axis]
        else:
            loops[depth].size = sizes[axis]
            depth += 1
    for level in range(depth, kOutputAxes):
        loops[level].size = 1
        for slot in range(slots):
            loops[level].stride[slot] = 0


cdef inline int64_t offset_of(const Finish* finish, int slot, const int64_t* start) noexcept nogil:
    cdef int64_t offset = 0
    cdef int axis
    for axis in range(kOutputAxes):
        offset += start[axis] * finish.strides[slot * kOutputAxes + axis]
    return offset


cdef void run_epilogue(const Finish* finish, const int64_t* start, const int64_t* sizes) noexcept nogil:
    cdef Level loops[kOutputAxes]
    cdef char* out = finish.out + offset_of(finish, 0, start)
    cdef int64_t i, j, k
    list_loops(finish, sizes, 1, False, loops)
    for k in range(loops[3].size):
        for j in range(loops[2].size):
            for i in range(loops[1].size):
                igemm_kernels(finish.kernels).finish_pixels(
                    &finish.epilogue, out + i * loops[1].stride[0] + j * loops[2].stride[0] + k * loops[3].stride[0],
                    loops[0].size, loops[0].stride[0], start[kAllChannels], sizes[kAllChannels],
                )


cdef void run_rest(const Finish* finish, const int64_t* start, const int64_t* sizes) noexcept nogil:
    cdef Level loops[kOutputAxes]
    cdef ChainBox box
    cdef int level, slot, slots = 1 + finish.rest.arrays
    cdef int64_t i, j
    list_loops(finish, sizes, slots, True, loops)
    for level in range(3):
        box.size[level] = loops[level].size
        for slot in range(slots):
            box.stride[slot][level] = loops[level].stride[slot]
    for j in range(loops[4].size):
        for i in range(loops[3].size):
            for slot in range(slots):
                box.data[slot] = finish.arrays[slot - 1] if slot else finish.out
                box.data[slot] += offset_of(finish, slot, start) + i * loops[3].stride[slot] + j * loops[4].stride[slot]
            run_chain(finish.rest, &box)


cdef void finish_box(const Finish* finish, const int64_t* start, const int64_t* sizes, bint epilogue_is_done) noexcept nogil:
    """`start` and `sizes` have the six axes of strided.pxd. `finish` may be null."""
    if finish == NULL or (epilogue_is_done and finish.rest == NULL):
        return
    cdef int64_t first[kOutputAxes]
    cdef int64_t counts[kOutputAxes]
    cdef int64_t group, together = sizes[kGroup] if sizes[kChannel] == finish.out_channels else 1
    cdef int axis
    for axis in range(kAllChannels):
        first[axis], counts[axis] = start[axis], sizes[axis]
    for group in range(sizes[kGroup] // together):
        first[kAllChannels] = (start[kGroup] + group) * finish.out_channels + start[kChannel]
        counts[kAllChannels] = together * sizes[kChannel]
        if finish.has_epilogue and not epilogue_is_done:
            run_epilogue(finish, first, counts)
        if finish.rest != NULL:
            run_rest(finish, first, counts)

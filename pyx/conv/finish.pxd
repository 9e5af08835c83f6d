from libc.stdint cimport int64_t

from convdrop._native.chain cimport Chain, kMostChainOperands
from convdrop._native.epilogue cimport Epilogue, kWidestVector
from convdrop._native.kernels cimport Kernels


cdef enum:
    kOutputAxes = 5  # four of positions, and the channels of all groups


cdef struct Finish:
    # A Finisher, on the memory of one run.
    const Kernels* kernels
    Epilogue epilogue
    bint has_epilogue
    const Chain* rest  # or null
    char* out
    char** arrays  # of `rest`
    const int64_t* strides  # kOutputAxes for the output, and then for each of those
    const int* order  # of the axes, from the output's innermost
    int64_t out_channels  # in a group


cdef class Finisher:
    cdef Finish finish
    cdef Chain rest
    cdef char numbers[3][kWidestVector]
    cdef int affine_array[3]
    cdef int residual_array, first_rest_array
    cdef int64_t strides[(1 + kMostChainOperands) * kOutputAxes]
    cdef int order[kOutputAxes]

    cdef void bind(self, Finish* finish, char* out, char** arrays) noexcept nogil


cdef void finish_box(const Finish* finish, const int64_t* start, const int64_t* sizes, bint epilogue_is_done) noexcept nogil

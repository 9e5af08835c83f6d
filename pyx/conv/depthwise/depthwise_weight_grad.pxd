from libc.stdint cimport int64_t

from convdrop._native.depthwise_weight_grad_kernels cimport Planes
from convdrop._native.kernels cimport Kernels
from convdrop._native.prefetch cimport Prefetch
from convdrop._native.window cimport Window


cdef struct DepthwiseLayout:
    int group  # input channels in a group, or 0 if these kernels are not used
    int64_t zero_row, ring_rows  # in bytes, and of the source's Ring; all the Rings' sizes are 0 with channels last
    int64_t strips[2]  # of the source's and the gradient's Ring
    int64_t tap  # bytes between the rows of sums


cdef struct DepthwiseSums:
    # One block of channels.
    const Kernels* kernels
    DepthwiseLayout* depthwise
    Window* window
    const int64_t* gradient_strides
    const char* source
    const char* gradient
    int64_t sample
    Planes planes  # with channels last, only its row is used


cdef void start_depthwise_sums(DepthwiseSums* job, char* scratch, Prefetch* ahead) noexcept nogil
cdef void add_depthwise_sums(DepthwiseSums* job, char* sums, int64_t position, int64_t count) noexcept nogil

from libc.stdint cimport int64_t

from convdrop._native.kernels cimport Kernels


cdef extern from "conv/direct_kernels.h" namespace "convdrop" nogil:
    enum:
        kMaxDirectOutChannels

    struct Band:
        const char* source
        const char* weight
        const char* bias
        char* out
        int64_t source_row, source_channel, out_row, out_channel, weight_channel, weight_out, bias_out, next_source, next_out
        int64_t channels, source_rows, source_width, out_width, first_row, end_row, top, first_tap, tap_step
        int taps, out_channels

    struct DirectKernels:
        void (*direct)(const Band*) noexcept nogil

    const DirectKernels* direct_kernels(const Kernels* kernels)

from libc.stdint cimport int64_t

from convdrop._native.igemm_kernels cimport Point
from convdrop._native.kernels cimport Kernels
from convdrop._native.panels cimport Tables
from convdrop._native.strided cimport Blocked
from convdrop._native.window cimport Axis, OutputBox


cdef struct TapSpan:
    # One axis of a class: `count` steps of one phase from `step`, and the taps that they use.
    int64_t phase, step, count, first_tap, taps
    int64_t window, out
    int64_t masked_step  # the first step on the whole axis if some of these read padding through masks, or else -1


cdef void describe_span(const Axis* axis, const Blocked* result, int64_t start, int64_t size, TapSpan* span) noexcept nogil
cdef bint next_class(const Axis* axes, const Blocked* results, const OutputBox* box, TapSpan* spans) noexcept nogil
cdef void add_masked_row(
    const Kernels* kernels, const Axis* axes, const TapSpan* spans, Tables* tables, int64_t pitch, int64_t d, int64_t h, Point start
) noexcept nogil

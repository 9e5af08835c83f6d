# The C++ side: see kernels/kernels.h and kernels/machine.h.
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t


cdef extern from "machine.h" namespace "convdrop" nogil:
    enum Lanes:
        kChannelLanes
        kPointLanes
        kGroupLanes
        kMaskedLanes

    enum:
        kMaxTileWidth
        kMaxOperands
        kMaxPixelGroup
        kMaxRollingOuts
        kMaxStripes
        kOperatorCount
        kPieceBytes
        kPieceCredit
        kShortestRow
        kSumChunk
        kSumLanes
        kWeightGradChunk

    const char** kOperatorNames

    struct Point:
        int64_t window, out

    struct Run:
        int64_t window, panel, count, masks

    ctypedef uint16_t Mask

    struct Stripe:
        const char* row
        int64_t at, last, rows, stride

    struct Lookahead:
        Stripe* next
        Stripe* end
        int64_t pieces, rate, credit
        Stripe stripes[kMaxStripes]

    struct Plane:
        const char* source
        const char* weight
        const char* bias
        char* out
        const char* zeros
        char* spare
        int64_t source_row, out_row, weight_row, source_pixel, out_pixel, weight_column
        int64_t channels, source_rows, source_width, first_row, end_row, steps
        int stride, top, left
        bint transposed, pads_right

    struct Band:
        const char* source
        const char* weight
        const char* bias
        char* out
        int64_t source_row, source_channel, out_row, out_channel, weight_channel, weight_out, bias_out, next_source, next_out
        int64_t channels, source_rows, source_width, out_width, first_row, end_row, top, first_tap, tap_step
        int taps, outs

    struct PixelRow:
        const char* source
        const char* factors
        char* out
        int64_t source_row, source_pixel, pixel, tap, channels, source_width, rows, first_row, end_row, top, wrap, first_tap, tap_step
        Lookahead* ahead
        int taps, group, stride

    struct Product:
        const char* window
        const char* panel
        char* out
        const Point* points
        const Run* runs
        const Mask* masks
        Lookahead* ahead
        int64_t point_count, run_count, sliding_row
        int64_t window_step, panel_step, out_step, plane_stride
        int64_t repeats, next_window, next_panel, next_out
        int lanes, width, height
        bint resume, biased

    struct Ring:
        const char* planes
        char* room
        int64_t plane_stride, height, width, strip, rows, end

    struct Planes:
        Ring source, gradient
        const char* zeros
        PixelRow row
        int64_t stride, padding

    struct Loop:
        int64_t size
        int64_t stride[3]

    struct Stream:
        uint64_t seed, call
        uint32_t threshold
        double scale

    struct Box:
        char* data[kMaxOperands + 1]
        int64_t size[3]
        int64_t stride[kMaxOperands + 1][3]
        int64_t ahead[2]

    enum PoolMode:
        kPoolSum
        kPoolMax
        kPoolUnmark

    struct Span:
        int64_t scale, begin, end, divisor, step

    struct Range:
        int64_t first, end

    struct Pool:
        char* data[3]
        int64_t stride[3][3]
        const Range* ranges[3]
        int64_t first[3]
        int64_t count[3]
        int64_t step[3]
        int64_t pitch[3]
        int mode
        bint whole_lines

    ctypedef void (*Operator)(const Box*) noexcept nogil
    ctypedef void (*Elementwise)(char*, const char*, const char*, const Loop*) noexcept nogil

    struct Kernels:
        int itemsize, vector_lanes, mask_registers, shallow_depth
        int* tile_points
        void (*multiply)(const Product*) noexcept nogil
        bint (*all_finite)(const char*, int64_t) noexcept nogil
        void (*stencil)(const Plane*) noexcept nogil
        void (*narrow_stencil)(const Plane*) noexcept nogil
        void (*rolling)(const Band*) noexcept nogil
        void (*pixels)(const PixelRow*, int64_t, int64_t) noexcept nogil
        void (*pixel_sums)(const PixelRow*, int64_t, int64_t) noexcept nogil
        void (*planar_weight_grad)(Planes*, int64_t, int64_t) noexcept nogil
        Elementwise pack, copy, gather, scatter, scatter_add
        Operator* operators
        Operator* add_terms
        void (*pool)(const Pool*) noexcept nogil
        void (*accumulate)(char*, const char*, int64_t, int64_t) noexcept nogil
        void (*sum_chunk)(char*, const char*, int64_t) noexcept nogil
        void (*random_words)(uint32_t*, uint64_t, int64_t, const Stream*) noexcept nogil
        void (*random_block)(uint32_t*, uint64_t, const Stream*) noexcept nogil
        void (*dropout_run)(char*, const char*, uint64_t, int64_t, const Stream*) noexcept nogil
        void (*dropout_select)(char*, const char*, const char*, const Loop*, const Stream*) noexcept nogil
        void (*draw)(char*, int64_t, int64_t, bint, const Stream*) noexcept nogil

    ctypedef struct FloatMode:
        pass

    const Kernels* kIntegerKernels
    const double kNoBias

    void choose_kernel_rows(PixelRow* row, int64_t top, int64_t step, int64_t height)
    Range range_of(const Span& span, int64_t target, int64_t size)
    const Kernels* find_kernels(const char* name)
    bint is_intel()
    FloatMode enter_standard_mode()
    void set_float_mode(FloatMode mode)
    int64_t take_next(int64_t* counter)


cdef inline int64_t ceil_div(int64_t a, int64_t b) noexcept nogil:
    """For a >= 0 and b > 0."""
    return a if b == 1 else (a + b - 1) // b


cdef inline const char* bias_at(size_t address) noexcept nogil:
    """A call without a bias gives address 0 and stride 0."""
    return <const char*>(address or <size_t>&kNoBias)

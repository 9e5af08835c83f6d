// What the Cython modules may ask of the depthwise kernels.
#pragma once
#include "conv/epilogue.h"
#include "conv/prefetch.h"
#include "kernels.h"

namespace convdrop {

// Some rows of a 3x3 depthwise convolution. `first_row` is even.
struct Plane {
    const char *source, *weight, *bias;
    char* out;
    const char* zeros;         // stands in for the padding rows
    char* spare;               // takes the rows past `end_row`
    const Epilogue* epilogue;  // or null; only with channels last, not transposed, and with no residual
    int64_t source_row, out_row, weight_row, source_pixel, out_pixel, weight_column;
    int64_t channels;  // that are dense in each pixel, or 0 for one channel with dense rows
    int64_t source_rows, source_width, first_row, end_row;
    int64_t steps;  // in a row: outputs, or source positions if transposed
    int stride;
    int top, left;  // the padding: 1 if transposed, or else 0 or 1
    bool transposed, pads_right;
    bool is_cached;  // if not, channels-last pixels are taken one at a time, in an order that the hardware prefetches
};

constexpr int kMaxNhwcGroup = 8;

// One row of outputs, for depthwise_nhwc.h and depthwise_nhwc_weight_grad.h.
// Output x meets tap w at column x * stride + first_tap + w * tap_step.
struct NhwcRow {
    const char* source;                // the row that kernel row 0 meets, which need not exist; or a Ring's scratch
    const char* factors;               // the packed weights, or the row of the gradient
    char* out;                         // the row of outputs, or the sums: a row of channels for each input channel and tap
    int64_t source_row, source_pixel;  // between the rows that the kernel meets, and along them
    int64_t pixel, tap;                // along the outputs or the gradient, and between the rows of sums
    int64_t channels, source_width;
    int64_t rows, first_row, end_row;  // of the kernel, and those of them that meet the source
    int64_t first_tap, tap_step;
    int64_t top, wrap;  // in a Ring, kernel row h meets row (top + h) & wrap; otherwise they are 0 and -1
    Prefetch* ahead;    // for a Ring, or null; each vector that is multiplied is a step
    int taps, group, stride;
};

// Kernel row h meets the source's row top + h * step.
CONVDROP_INLINE void choose_kernel_rows(NhwcRow* row, int64_t top, int64_t step, int64_t height) {
    int64_t first = 0, end = row->rows;
    while (first < end && uint64_t(top + first * step) >= uint64_t(height)) ++first;
    while (first < end && uint64_t(top + (end - 1) * step) >= uint64_t(height)) --end;
    row->first_row = first, row->end_row = end;
}

struct DepthwiseKernels {
    void (*depthwise_3x3)(const Plane* plane);
    void (*depthwise_3x3_narrow)(const Plane* plane);  // only with mask registers
    void (*depthwise_nhwc)(const NhwcRow* row, int64_t first, int64_t end);
};

}  // namespace convdrop

// What the Cython modules may ask of an instruction set. All offsets and strides count bytes,
// so only the kernels know the element type, and no operand has to be aligned.
#pragma once
#include <stdint.h>

#include "elementwise.h"
#include "pooling.h"

namespace convdrop {

// What the lanes of a vector span. They never span one sum.
enum Lanes {
    kChannelLanes,  // a window element is broadcast; the panel holds vectors
    kPointLanes,    // the window holds vectors; a panel element is broadcast
    kGroupLanes,    // both hold vectors, one group in each lane
    kMaskedLanes,   // as kPointLanes, but masks stand in for the padding, so that nothing is packed
};

constexpr int kMaxTilePoints = 10, kMaxTileWidth = 6;
constexpr double kNoBias = 0;  // a zero of either type

// One row of the im2col matrix: where it starts in the window, and where its results go.
struct Point {
    int64_t window, out;
};

// A stretch of the reduction along which both operands advance by a fixed step. `count` is positive.
struct Run {
    int64_t window, panel, count;
    int64_t masks;  // where its row of masks starts
};

// One bit for each lane. A row has one for each point: the first row says what is stored, and a run's what is loaded.
typedef uint16_t Mask;

// Memory that the next task will touch. The arithmetic fetches it a piece at a time: a burst would stall.
constexpr int kPieceBytes = 256, kPieceCredit = 1 << 16, kMaxStripes = 32;
struct Stripe {
    const char* row;
    int64_t at, last;  // the next piece in the row, and its last
    int64_t rows, stride;
};
struct Lookahead {
    Stripe *next, *end;
    int64_t pieces;
    int64_t rate, credit;  // what each step of a tile earns, and what is not yet spent
    Stripe stripes[kMaxStripes];
};

// out[point, j] = the chain of window[point, k] * panel[k, j] over the runs, for j < width.
// It is repeated `repeats` times, with the three operands advanced by their `next_` strides.
struct Product {
    const char *window, *panel;
    char* out;
    const Point* points;
    const Run* runs;
    const Mask* masks;
    Lookahead* ahead;  // or null
    int64_t point_count, run_count;
    // If above 1: the points come in rows of this many, each |window_step| on from the last.
    int64_t sliding_row;
    int64_t window_step, panel_step, out_step;
    int64_t plane_stride;  // between the lanes of a panel that is not packed, or 0 if they are dense
    int64_t repeats, next_window, next_panel, next_out;
    int lanes, width, height;  // a tile has at most `height` points
    bool resume;               // continue the chains in `out`
    bool biased;               // add the panel's first row at the end
};

// Some rows of a 3x3 depthwise convolution. `first_row` is even.
struct Plane {
    const char *source, *weight, *bias;
    char* out;
    const char* zeros;  // stands in for the padding rows
    char* spare;        // takes the rows past `end_row`
    int64_t source_row, out_row, weight_row, source_pixel, out_pixel, weight_column;
    int64_t channels;  // that are dense in each pixel, or 0 for one channel with dense rows
    int64_t source_rows, source_width, first_row, end_row;
    int64_t steps;  // in a row: outputs, or source positions if transposed
    int stride;
    int top, left;  // the padding: 1 if transposed, or else 0 or 1
    bool transposed, pads_right;
};

constexpr int kMaxRollingOuts = 4;

// Some rows of one group of one sample, for rolling.h. Output (y, x) meets tap (h, w) at the source's
// row y + h - top and column x + first_tap + w * tap_step. Rows are dense, and so are the taps of each weight.
struct Band {
    const char *source, *weight, *bias;
    char* out;
    int64_t source_row, source_channel, out_row, out_channel, weight_channel, weight_out, bias_out;
    int64_t next_source, next_out;  // how far ahead to prefetch
    int64_t channels, source_rows, source_width, out_width, first_row, end_row;
    int64_t top, first_tap, tap_step;
    int taps, outs;
};

constexpr int kMaxPixelGroup = 8;

// One row of outputs, for pixels.h and pixel_sums.h. Output x meets tap w at column x * stride + first_tap + w * tap_step.
struct PixelRow {
    const char* source;                // the row that kernel row 0 meets, which need not exist; or a Ring's room
    const char* factors;               // the packed weights, or the row of the gradient
    char* out;                         // the row of outputs, or the sums: a row of channels for each input channel and tap
    int64_t source_row, source_pixel;  // between the rows that the kernel meets, and along them
    int64_t pixel, tap;                // along the outputs or the gradient, and between the rows of sums
    int64_t channels, source_width;
    int64_t rows, first_row, end_row;  // of the kernel, and those of them that meet the source
    int64_t first_tap, tap_step;
    int64_t top, wrap;  // in a Ring, kernel row h meets row (top + h) & wrap; otherwise they are 0 and -1
    Lookahead* ahead;   // for a Ring, or null; each vector that is multiplied is a step
    int taps, group, stride;
};

// Kernel row h meets the source's row top + h * step.
CONVDROP_INLINE void choose_kernel_rows(PixelRow* row, int64_t top, int64_t step, int64_t height) {
    int64_t first = 0, end = row->rows;
    while (first < end && uint64_t(top + first * step) >= uint64_t(height)) ++first;
    while (first < end && uint64_t(top + (end - 1) * step) >= uint64_t(height)) --end;
    row->first_row = first, row->end_row = end;
}

// A vector of dense planes, and room for some of their rows with channels last.
struct Ring {
    const char* planes;
    char* room;
    int64_t plane_stride, height, width;
    int64_t strip, rows;  // what is turned at a time and what the room holds, both powers of two
    int64_t end;          // of the rows that have been turned
};

// One sample of a weight gradient of pixel_sums.h, with planes.
struct Planes {
    Ring source, gradient;
    const char* zeros;        // stands in for the padding rows
    PixelRow row;             // as far as all the rows share it
    int64_t stride, padding;  // from row to row
};

struct Loop {
    int64_t size, stride[3];  // operand 0 is written
};

struct Stream {
    uint64_t seed, call;
    uint32_t threshold;
    double scale;
};

// Three nested loops, innermost first, over a result and then its operands.
struct Box {
    char* data[1 + kMaxOperands];
    int64_t size[3], stride[1 + kMaxOperands][3];
    int64_t ahead[2];  // the normalising operators prefetch this far from each line of their result
};

// An operator needs rows of at least this many elements, dense in the result, and dense or broadcast in each operand.
constexpr int kShortestRow = 16;
typedef void (*Operator)(const Box* box);

#define CONVDROP_COUNT(...) +1
constexpr int kOperatorCount = 0 CONVDROP_ELEMENTWISE(CONVDROP_COUNT);
#define CONVDROP_NAME(types, Result, name, ...) #name,
constexpr const char* kOperatorNames[] = {CONVDROP_ELEMENTWISE(CONVDROP_NAME)};
#define CONVDROP_INDEX(types, Result, name, ...) kIndexOf_##name,
enum OperatorIndex { CONVDROP_ELEMENTWISE(CONVDROP_INDEX) };

// A box of a pooling's targets, on three spatial axes. Each pointer is to position (0, 0, 0), which need not exist.
struct Pool {
    char* data[3];  // the targets, the sources, and the marks or null
    int64_t stride[3][3];
    const Range* ranges[3];
    int64_t first[3], count[3], step[3];
    int64_t pitch[3];  // what one position on each axis adds to a mark
    int mode;
    bool whole_lines;  // each position holds a cache line of planes, rather than one
};

// Runs over three nested loops, innermost first.
typedef void (*Elementwise)(char* out, const char* a, const char* b, const Loop* loops);

// The integer types have no convolution and no random numbers.
struct Kernels {
    int itemsize, vector_lanes, mask_registers, shallow_depth;
    int tile_points[kMaxTileWidth + 1];  // the most points that fit in registers, by tile width
    void (*multiply)(const Product* product);
    bool (*all_finite)(const char* values, int64_t bytes);
    void (*stencil)(const Plane* plane);
    void (*narrow_stencil)(const Plane* plane);  // only with mask registers
    void (*rolling)(const Band* band);           // likewise
    void (*pixels)(const PixelRow* row, int64_t first, int64_t end);
    void (*pixel_sums)(const PixelRow* row, int64_t first, int64_t end);
    void (*planar_weight_grad)(Planes* planes, int64_t first, int64_t end);
    Elementwise pack, copy;                    // the same, but a transpose streams through its source, or its destination
    Elementwise gather, scatter, scatter_add;  // `b` holds offsets in elements, into `a` for the first and into `out` otherwise
    Operator operators[kOperatorCount];
    // For the operators of CONVDROP_TERMS, on rows of any length. The result is the kSumLanes lanes of a sum.
    Operator add_terms[kOperatorCount];
    void (*pool)(const Pool* pool);
    void (*accumulate)(char* total, const char* values, int64_t stride, int64_t count);
    void (*sum_chunk)(char* total, const char* values, int64_t count);
    void (*random_words)(uint32_t* words, uint64_t first, int64_t count, const Stream* stream);
    void (*random_block)(uint32_t* words, uint64_t block, const Stream* stream);
    void (*dropout_run)(char* out, const char* x, uint64_t first, int64_t count, const Stream* stream);
    void (*dropout_select)(char* out, const char* x, const char* words, const Loop* loops, const Stream* stream);
    void (*draw)(char* out, int64_t first, int64_t count, bool normal, const Stream* stream);
};

// Each table has float32, then float64.
extern const Kernels kScalarKernels[2], kAvx2Kernels[2], kAvx512Kernels[2], kNeonKernels[2];
// int64, then uint8, for every instruction set.
extern const Kernels kIntegerKernels[2];

}  // namespace convdrop

// What the Cython modules may ask of the implicit-GEMM micro-kernels.
#pragma once
#include "conv/prefetch.h"
#include "kernels.h"

namespace convdrop {

// What the lanes of a vector span. They never span one sum.
enum Lanes {
    kChannelLanes,  // a window element is broadcast; the panel holds vectors
    kPointLanes,    // the window holds vectors; a panel element is broadcast
    kGroupLanes,    // both hold vectors, one group in each lane
    kMaskedLanes,   // as kPointLanes, but masks stand in for the padding, so that nothing is packed
};

constexpr int kMaxTilePoints = 10, kMaxTileWidth = 6;

// One row of the im2col matrix: where it starts in the window, and where its results go.
struct Point {
    int64_t window, out;
};

// A stretch of the reduction along which both operands advance by a fixed step. `count` is positive.
struct Run {
    int64_t window, panel, count;
    int64_t masks;  // where its row of masks starts
};

// out[point, j] = the chain of window[point, k] * panel[k, j] over the runs, for j < width.
// It is repeated `repeats` times, with the three operands advanced by their `next_` strides.
struct Product {
    const char *window, *panel;
    char* out;
    const Point* points;
    const Run* runs;
    const LaneMask* masks;  // rows of one for each point: the first row says what is stored, and a run's what is loaded
    Prefetch* ahead;  // or null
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

struct IgemmKernels {
    int short_depth;                     // the longest reduction that short_reduction.h takes
    int tile_points[kMaxTileWidth + 1];  // the most points that fit in registers, by tile width
    void (*multiply)(const Product* product);
};

}  // namespace convdrop

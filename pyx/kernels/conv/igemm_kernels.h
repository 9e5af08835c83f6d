// What the Cython modules may ask of the implicit-GEMM micro-kernels.
#pragma once
#include "conv/epilogue.h"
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
    Prefetch* ahead;        // or null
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

constexpr int kMaxPackedWidth = 4, kMaxWidePackedPoints = 8;  // each point takes a register for its pointer

// Ranges of memory to prefetch into L2, `rate` bytes for each step of a tile.
struct PrefetchStream {
    const char *at, *end;
    int64_t rate;
    int64_t later, size, stride;  // how many ranges follow this one, their bytes, and the distance between them
};

// A Product with kChannelLanes, for packed.h. The steps of a run are dense in the window, and `panel_step` is a panel's width.
struct PackedProduct {
    const char *window, *panel;
    char* out;
    const Point* points;
    const Run* runs;
    const Epilogue* epilogue;  // null if the chains go on in a later call, which adds the bias then
    PrefetchStream* stream;
    int64_t point_count, run_count, panel_step, next_panel;
    int64_t first_channel, channels;  // among all the output's
    int64_t lead;                     // a tile prefetches the outputs that come this many points later,
    int64_t next_out;                 // and past the last point, those of a box that lies this far on
    int height;
    bool resume;
};

// See gemm_kernels.h.
struct GemmShape;
struct GemmBlock;
struct GemmScratch;

struct IgemmKernels {
    int short_depth;                     // the longest reduction that short_reduction.h takes
    int tile_points[kMaxTileWidth + 1];  // the most points that fit in registers, by tile width
    void (*multiply)(const Product* product);
    void (*multiply_packed)(const PackedProduct* product);  // only with vectors
    // gemm.h, also only with vectors. `next` is the block that this thread will probably take after this one, or null.
    void (*multiply_block)(const GemmShape* shape, const GemmBlock* block, const GemmBlock* next, GemmScratch* scratch);
    // Applies an epilogue to biased outputs: `channels` dense ones in each of some pixels.
    void (*finish_pixels)(const Epilogue* epilogue, char* out, int64_t pixels, int64_t pitch, int64_t first_channel, int64_t channels);
};

}  // namespace convdrop

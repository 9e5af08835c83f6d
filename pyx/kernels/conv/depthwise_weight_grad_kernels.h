// What the Cython modules may ask of the kernels for depthwise weight gradients.
#pragma once
#include "conv/depthwise_kernels.h"

namespace convdrop {

// A vector of dense planes, and room for some of their rows with channels last.
struct Ring {
    const char* planes;
    char* room;
    int64_t plane_stride, height, width;
    int64_t strip, rows;  // what is turned at a time and what the room holds, both powers of two
    int64_t end;          // of the rows that have been turned
};

// One sample of a weight gradient of depthwise_nhwc_weight_grad.h, with planes.
struct Planes {
    Ring source, gradient;
    const char* zeros;        // stands in for the padding rows
    PixelRow row;             // as far as all the rows share it
    int64_t stride, padding;  // from row to row
};

struct DepthwiseWeightGradKernels {
    void (*pixel_sums)(const PixelRow* row, int64_t first, int64_t end);
    void (*planar_weight_grad)(Planes* planes, int64_t first, int64_t end);
};

}  // namespace convdrop

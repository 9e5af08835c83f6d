// What the Cython modules may ask of the kernels for depthwise weight gradients.
#pragma once
#include "conv/depthwise_kernels.h"

namespace convdrop {

// A vector of dense planes, and scratch for some of their rows with channels last.
struct Ring {
    const char* planes;
    char* scratch;
    int64_t plane_stride, height, width;
    int64_t strip, rows;  // what is transposed at a time and what the scratch holds, both powers of two
    int64_t end;          // of the rows that have been transposed
};

// One sample of a weight gradient of depthwise_nhwc_weight_grad.h, with planes.
struct Planes {
    Ring source, gradient;
    const char* zeros;        // stands in for the padding rows
    NhwcRow row;              // as far as all the rows share it
    int64_t stride, padding;  // from row to row
};

struct DepthwiseWeightGradKernels {
    void (*nhwc_weight_grad)(const NhwcRow* row, int64_t first, int64_t end);
    void (*planar_weight_grad)(Planes* planes, int64_t first, int64_t end);
};

}  // namespace convdrop

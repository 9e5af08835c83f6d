// Compiled once for each instruction set.
#include "conv/depthwise_kernels.h"

#include "conv/depthwise_3x3.h"
#include "conv/depthwise_3x3_narrow.h"
#include "conv/depthwise_nhwc.h"

namespace convdrop {
namespace {

template <class T>
constexpr DepthwiseKernels table() {
    DepthwiseKernels table = {};
    if constexpr (kIsFloat<T>) {
        table.stencil = stencil<T>;
        table.narrow_stencil = narrow_stencil<T>;
        table.pixels = by_shape<T, PixelTiles, kLanes<T>>;
    }
    return table;
}

}  // namespace
}  // namespace convdrop

CONVDROP_DEFINE_FAMILY(DepthwiseKernels, depthwise)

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
        table.depthwise_3x3 = depthwise_3x3<T>;
        table.depthwise_3x3_narrow = depthwise_3x3_narrow<T>;
        table.depthwise_nhwc = by_shape<T, NhwcTiles, kLanes<T>>;
    }
    return table;
}

}  // namespace
}  // namespace convdrop

CONVDROP_DEFINE_FAMILY(DepthwiseKernels, depthwise)

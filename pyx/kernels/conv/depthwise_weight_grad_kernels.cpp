// Compiled once for each instruction set.
#include "conv/depthwise_weight_grad_kernels.h"

#include "conv/depthwise_nchw_weight_grad.h"

namespace convdrop {
namespace {

template <class T>
constexpr DepthwiseWeightGradKernels table() {
    DepthwiseWeightGradKernels table = {};
    if constexpr (kIsFloat<T>) {
        table.nhwc_weight_grad = nhwc_weight_grad<T>;
        table.planar_weight_grad = planar_weight_grad<T>;
    }
    return table;
}

}  // namespace
}  // namespace convdrop

CONVDROP_DEFINE_FAMILY(DepthwiseWeightGradKernels, depthwise_weight_grad)

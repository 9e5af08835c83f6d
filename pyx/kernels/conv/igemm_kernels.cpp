// Compiled once for each instruction set.
#include "conv/igemm_kernels.h"

#include "conv/short_reduction.h"
#include "conv/transposed.h"

namespace convdrop {
namespace {

template <class T>
void multiply(const Product* job) {
    if constexpr (kLanes<T> > 1)
        if (job->plane_stride) return multiply_turning<T>(*job, std::make_integer_sequence<int, kMaxTilePoints>{});
    if constexpr (kShallowDepth > 0)
        if (multiply_if_shallow<T>(*job, std::make_integer_sequence<int, kShallowDepth>{})) return;
    multiply_in_tiles<T>(*job);
}

template <class T>
constexpr IgemmKernels table() {
    IgemmKernels table = {};
    if constexpr (kIsFloat<T>) {
        for (int width = 1; width <= kMaxTileWidth; ++width) table.tile_points[width] = tile_points(width);
        table.short_depth = kShallowDepth;
        table.multiply = multiply<T>;
    }
    return table;
}

}  // namespace
}  // namespace convdrop

CONVDROP_DEFINE_FAMILY(IgemmKernels, igemm)

// Every kernel for one element type, built from the traits of the including file (see vector.h).
#pragma once
#include "copy.h"
#include "map.h"
#include "product.h"
#include "random.h"
#include "stencil.h"

namespace convdrop {
namespace {

// Constant-initialised, so loading the library runs no instruction that the processor may lack.
template <class T>
constexpr Kernels kernel_table() {
#define CONVDROP_POINTER(name, value) operator_##name<T>,
    Kernels table = {sizeof(T),
                     kLanes<T>,
                     {},
                     multiply<T>,
                     all_finite<T>,
                     stencil<T>,
                     stencil_weight_grad<T>,
                     copy<T, true>,
                     copy<T, false>,
                     convert<T>,
                     {CONVDROP_ELEMENTWISE(CONVDROP_POINTER)},
                     accumulate<T>,
                     sum_chunk<T>,
                     random_words,
                     random_block,
                     dropout_run<T>,
                     dropout_select<T>,
                     draw<T>};
    for (int width = 1; width <= kMaxTileWidth; ++width) table.tile_points[width] = tile_points(width);
    return table;
}

}  // namespace
}  // namespace convdrop

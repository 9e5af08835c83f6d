// Every kernel for one element type, built from the traits of the including file (see vector.h).
#pragma once
#include "copy.h"
#include "indexing.h"
#include "map.h"
#include "narrow_stencil.h"
#include "operators.h"
#include "pixel_sums.h"
#include "pixels.h"
#include "pool.h"
#include "random.h"
#include "rolling.h"
#include "shallow.h"
#include "stencil.h"
#include "stencil_sums.h"
#include "terms.h"
#include "turning.h"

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

// Constant-initialised, so loading the library runs no instruction that the processor may lack.
template <class T>
constexpr Kernels kernel_table() {
    using Wrapping = decltype(wrapping(T()));
    Kernels table = {};
    table.itemsize = sizeof(T);
    table.vector_lanes = kLanes<T>;
    table.mask_registers = kMaskRegisters;
    table.pack = copy<T, true>;
    table.copy = copy<T, false>;
    table.gather = gather<T>;
    table.scatter = scatter<T, false>;
    table.scatter_add = scatter<Wrapping, true>;
#define CONVDROP_POINTER(types, Result, name, ...) table.operators[kIndexOf_##name] = operator_if_it_exists<Operator_##name, T>();
    CONVDROP_ELEMENTWISE(CONVDROP_POINTER)
    if constexpr (sizeof(T) > 1) {
        table.pool = pool<T>;
        table.accumulate = accumulate<Wrapping>;
        table.sum_chunk = sum_chunk<Wrapping>;
    }
    if constexpr (kIsFloat<T>) {
        for (int width = 1; width <= kMaxTileWidth; ++width) table.tile_points[width] = tile_points(width);
#define CONVDROP_TERM(name) table.add_terms[kIndexOf_##name] = AddTerms<Operator_##name, T>::run;
        CONVDROP_TERMS(CONVDROP_TERM)
        table.shallow_depth = kShallowDepth;
        table.multiply = multiply<T>;
        table.all_finite = all_finite<T>;
        table.stencil = stencil<T>;
        table.narrow_stencil = narrow_stencil<T>;
        table.rolling = rolling<T>;
        table.pixels = by_shape<T, PixelTiles, kLanes<T>>;
        table.pixel_sums = pixel_sums<T>;
        table.planar_weight_grad = planar_weight_grad<T>;
        table.random_words = random_words;
        table.random_block = random_block;
        table.dropout_run = dropout_run<T>;
        table.dropout_select = dropout_select<T>;
        table.draw = draw<T>;
    }
    return table;
}

}  // namespace
}  // namespace convdrop

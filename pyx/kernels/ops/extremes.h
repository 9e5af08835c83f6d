// The maxima or minima of many dense rows in one call.
#pragma once
#include "ops/elementwise_kernels.h"
#include "ops/fold_each.h"
#include "ops/lanes.h"

namespace convdrop {
namespace {

// A NaN wins, and of equal elements the first. Preconditions: the loops are as in SumRows::along, and no row is empty.
template <class T, bool Largest>
void extremes(const Box* box) {
    using V = Vector<T>;
    const auto better = [](V a, V b) ALWAYS_INLINE { return Largest ? max_or_second(a, b) : min_or_second(a, b); };
    const int64_t length = box->size[0], stride = box->stride[1][1], last = (length - kLanes<T>)*int64_t(sizeof(T));
    for (int64_t row = 0; row < box->size[1]; row += kLanes<T>) {
        const int64_t rows = smaller(kLanes<T>, box->size[1] - row);
        const char* const first = box->data[1] + row * stride;
        V lanes[kLanes<T>];
        for (int64_t i = 0; i < rows; ++i) {
            const char* const from = first + i * stride;
            if (last < 0) {
                const FirstLanes<T> part = {int(length)};
                lanes[i] = part.mask() ? part.load(from) : fetch<T, true>(from);
                continue;
            }
            // `better` would drop a NaN, so the last one seen is kept apart.
            V best = load<V>(from + last), unordered = best;
            for (int64_t at = 0; at < last; at += 2 * sizeof(V)) {
                const V a = load<V>(from + at), b = load<V>(from + smaller(at + sizeof(V), last)), pair = a != a ? a : better(a, b);
                best = better(pair, best), unordered = pair != pair ? pair : unordered;
            }
            lanes[i] = unordered != unordered ? unordered : best;
        }
        for (int64_t i = rows; i < kLanes<T>; ++i) lanes[i] = V{};
        char* const found = box->data[0] + row * sizeof(T);
        store_first<T>(found, fold_each<T>(lanes, [=](V a, V b) ALWAYS_INLINE { return a != a ? a : better(a, b); }), rows);
        // The lanes lose the order of equal elements. That shows only in a zero's sign, so the first zero is looked up.
        for (int64_t i = 0; i < rows; ++i) {
            if (load<T>(found + i * sizeof(T)) != 0) continue;
            const char* zero = first + i * stride;
            while (zero < first + i * stride + (length - 1) * sizeof(T) && load<T>(zero) != 0) zero += sizeof(T);
            store(found + i * sizeof(T), load<T>(zero));
        }
    }
}

}  // namespace
}  // namespace convdrop

// Folds as many vectors as one has lanes, and so gives the results of that many rows in one vector.
#pragma once
#include "isa/vector.h"

namespace convdrop {
namespace {

// From two vectors of rows of 2 * Half lanes, the lower or upper half of each row.
template <int Half, int Upper>
struct HalfOfEach {
    static constexpr unsigned source(int i, int, int) { return i / Half * 2 * Half + Upper * Half + i % Half; }
};

// Lane i of the result is vector i folded as a chunk's lanes are: lane j + Half into lane j, and so on down. It overwrites `v`.
template <class T, int Half = kLanes<T> / 2, class Combine>
CONVDROP_INLINE Vector<T> fold_each(Vector<T>* v, Combine combine) {
    if constexpr (Half == 0) {
        return v[0];
    } else {
        UNROLLED_FOR (int i = 0; i < Half; ++i)
            v[i] = combine(shuffle<HalfOfEach<Half, 0>>(v[2 * i], v[2 * i + 1]), shuffle<HalfOfEach<Half, 1>>(v[2 * i], v[2 * i + 1]));
        return fold_each<T, Half / 2>(v, combine);
    }
}

template <class T>
CONVDROP_INLINE void store_first(char* to, Vector<T> values, int64_t count) {
    if (count == kLanes<T>) store(to, values);
    else __builtin_memcpy(to, &values, count * sizeof(T));
}

}  // namespace
}  // namespace convdrop

// The merge of chunks: neighbours are added, level by level. One launch takes several levels.
#pragma once
#include "arithmetic.h"
#include "common/strided.cu"

namespace convdrop {

constexpr int kMergeRadix = 64;  // the chunks that one thread merges
static_assert((kMergeRadix & (kMergeRadix - 1)) == 0, "only a power of two is a subtree of the whole merge");

// The tree over `Size` values, of which `count` exist. Zeros stand for the others: adding one carries a value over unchanged,
// but for the sign of a zero, which no result keeps.
template <int Size>
CONVDROP_INLINE T merged(const T* first, int64_t stride, int count) {
    if constexpr (Size == 1) {
        return count > 0 ? *first : T(0);
    } else {
        T left = merged<Size / 2>(first, stride, count);
        // Small trees do not branch, so that all their loads are in flight at once.
        if (Size > 8 && count <= Size / 2) return left;
        return wrapping(left) + wrapping(merged<Size / 2>(first + Size / 2 * stride, stride, count - Size / 2));
    }
}

struct MergeParameters {
    T* target;
    const T* source;
    int64_t count;   // of chunks
    int64_t stride;  // between chunks, in the source and in a target that takes several
    Divisor elements;
    ThreadNest<2> nest;
};

// Requires: count >= 1, and a target apart from the source, with space for one result for each kMergeRadix chunks.
CONVDROP_KERNEL(merge, MergeParameters, kThreads) {
    int64_t tree = thread_number(first_block), offsets[2] = {};
    p.nest.locate(p.elements.take(tree), offsets);
    int64_t count = least<int64_t>(p.count - tree * kMergeRadix, kMergeRadix);
    if (count <= 0) return;
    p.target[tree * p.stride + offsets[0]] =
        merged<kMergeRadix>(p.source + tree * kMergeRadix * p.stride + offsets[1], p.stride, int(count)) + T(0);
}

}  // namespace convdrop

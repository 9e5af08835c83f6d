// Moves through a table of offsets. A scatter sorts its targets, so that no two threads write one and no atomic reorders a sum.
#pragma once
#include "arithmetic.h"
#include "common/strided.cu"

namespace convdrop {

enum { kPlain, kIndexed, kOffsets, kIndexingOperands };

struct IndexingParameters {
    T *plain, *indexed;
    const int64_t* offsets;
    int64_t* targets;      // a scatter's: where each element goes
    const int64_t* order;  // a scatter's: the elements, sorted stably by their targets
    int64_t add;
    ThreadNest<kIndexingOperands> nest;

    struct IndexedOffsets {
        int64_t plain, indexed;
    };

    CONVDROP_METHOD IndexedOffsets places(int64_t number) const {
        int64_t at[kIndexingOperands] = {};
        nest.locate(number, at);
        return {at[kPlain], at[kIndexed] + offsets[at[kOffsets]]};
    }
};

// Requires: every offset leads to an element of `indexed`, since none is checked here.
CONVDROP_KERNEL(gather, IndexingParameters, kThreads) {
    int64_t number = thread_number(first_block);
    if (number >= p.nest.count) return;
    auto places = p.places(number);
    p.plain[places.plain] = p.indexed[places.indexed];
}

// Requires: the nest is in row-major order, and `targets` has space for all its elements.
CONVDROP_KERNEL(find_targets, IndexingParameters, kThreads) {
    int64_t number = thread_number(first_block);
    if (number < p.nest.count) p.targets[number] = p.places(number).indexed;
}

// Of a run of elements with one target, the first adds them all, or the last overwrites it. A long run is added in float64.
// Requires: find_targets has filled `targets` from the same nest, and `order` sorts them stably.
CONVDROP_KERNEL(scatter, IndexingParameters, kThreads) {
    int64_t rank = thread_number(first_block), count = p.nest.count;
    if (rank >= count) return;
    int64_t target = p.targets[p.order[rank]], rival = p.add ? rank - 1 : rank + 1;
    if (within(rival, count) && p.targets[p.order[rival]] == target) return;
    T result = p.indexed[target];
    if (kIsFloat<T> && p.add && rank + kLongestChain < count && p.targets[p.order[rank + kLongestChain]] == target) {
        double wide = result;
        for (; rank < count && p.targets[p.order[rank]] == target; ++rank) wide += p.plain[p.places(p.order[rank]).plain];
        p.indexed[target] = T(wide);
        return;
    }
    for (; rank < count && p.targets[p.order[rank]] == target; ++rank) {
        T value = p.plain[p.places(p.order[rank]).plain];
        result = p.add ? T(wrapping(result) + wrapping(value)) : value;
    }
    p.indexed[target] = result;
}

}  // namespace convdrop

// The sum of each chunk of each result. common/pairwise.cu merges them.
#pragma once
#include "ops/operators.cu"

namespace convdrop {

constexpr int kTermOperands = 4, kLanes = kSumLanes, kSumsInBlock = kThreads / kLanes;
static_assert(kThreads % kLanes == 0, "the lanes of one sum share a block");

struct SumParameters {
    T* partials;  // [chunk][result]
    const T* operands[kTermOperands];
    int64_t sums;           // chunks times results
    int64_t along_results;  // whether neighbouring threads take neighbouring results, or neighbouring lanes
    Divisor results;
    ThreadNest<kTermOperands> kept, reduced;
};

// Loads a few elements before it adds any, so that they are in flight together.
template <class Term>
CONVDROP_INLINE T lane_sum(const SumParameters& p, int64_t number, int lane) {
    constexpr int kInFlight = 4, kOperands = kOperandsOf<Term>;
    int64_t starts[kTermOperands] = {};
    p.kept.locate(p.results.take(number), starts);
    int64_t end = least((number + 1) * kSumChunk, p.reduced.count);
    T sum = 0;
    for (int64_t first = number * kSumChunk + lane; first < end; first += kInFlight * kLanes) {
        T values[kInFlight][kOperands];
        UNROLLED_FOR (int j = 0; j < kInFlight; ++j) {
            int64_t offsets[kTermOperands] = {starts[0], starts[1], starts[2], starts[3]};
            p.reduced.locate(least(first + j * kLanes, end - 1), offsets);
            UNROLLED_FOR (int i = 0; i < kOperands; ++i) values[j][i] = p.operands[i][offsets[i]];
        }
        UNROLLED_FOR (int j = 0; j < kInFlight; ++j)
            if (first + j * kLanes < end) sum = wrapping(sum) + wrapping(evaluate<Term>(values[j]));
    }
    return sum;
}

// Requires: `partials` has space for `sums` elements, and every thread of the block calls it.
template <class Term>
CONVDROP_INLINE void sum_chunks(int64_t first, const SumParameters& p, T* partials, T (&lanes)[kSumsInBlock][kLanes + 1]) {
    int own = p.along_results ? threadIdx.x % kSumsInBlock : threadIdx.x / kLanes;
    int lane = p.along_results ? threadIdx.x / kSumsInBlock : threadIdx.x % kLanes;
    if (first + own < p.sums) lanes[own][lane] = lane_sum<Term>(p, first + own, lane);
    __syncthreads();
    if (threadIdx.x >= kSumsInBlock || first + threadIdx.x >= p.sums) return;
    T sums[kLanes];
    UNROLLED_FOR (int j = 0; j < kLanes; ++j) sums[j] = lanes[threadIdx.x][j];
    UNROLLED_FOR (int width = kLanes / 2; width > 0; width /= 2) {
        UNROLLED_FOR (int j = 0; j < kLanes / 2; ++j)
            if (j < width) sums[j] = wrapping(sums[j]) + wrapping(sums[j + width]);
    }
    partials[first + threadIdx.x] = sums[0];
}

#define CONVDROP_SUM(term)                                                                               \
    CONVDROP_KERNEL(sum_##term, SumParameters, kThreads) {                                               \
        __shared__ T lanes[kSumsInBlock][kLanes + 1];                                                    \
        sum_chunks<Operator_##term<T>>((first_block + blockIdx.x) * kSumsInBlock, p, p.partials, lanes); \
    }
CONVDROP_TERMS(CONVDROP_SUM)

struct SumPairParameters {
    T* second_partials;
    SumParameters sum;
};

struct SecondOperand {
    static constexpr bool kExists = true;
    typedef T Signature(T, T);
    CONVDROP_INLINE T value(T, T second) { return second; }
};

struct UnscaledCenteredProduct {
    static constexpr bool kExists = kIsFloat<T>;
    typedef T Signature(T, T, T);
    CONVDROP_INLINE T value(T c, T x, T mean) { return Operator_centered_product<T>::value(c, x, mean, 1); }
};

// Even blocks sum operand 0, and odd ones the term, so that what both read is still in the cache for the later one.
#define CONVDROP_SUM_PAIR(name, Term)                                                     \
    CONVDROP_KERNEL(sum_pair_##name, SumPairParameters, kThreads) {                       \
        __shared__ T lanes[kSumsInBlock][kLanes + 1];                                     \
        const int64_t block = first_block + blockIdx.x, first = block / 2 * kSumsInBlock; \
        if (block % 2) sum_chunks<Term>(first, p.sum, p.second_partials, lanes);          \
        else sum_chunks<Operator_copy<T>>(first, p.sum, p.sum.partials, lanes);           \
    }
CONVDROP_SUM_PAIR(second_operand, SecondOperand)
CONVDROP_SUM_PAIR(centered_product, Operator_centered_product<T>)
CONVDROP_SUM_PAIR(unscaled_centered_product, UnscaledCenteredProduct)

}  // namespace convdrop

// The means and rescalings of include/moments.h. Each thread tests one row. The few rows that fail are computed again by
// the whole block, one by one.
#pragma once
#include "moments.h"
#include "common/strided.cu"

namespace convdrop {

enum { kRowResult, kRowElements, kRowCenter, kRowSquares, kRowOperands };
constexpr int kRowProbes = 32, kChunksAtOnce = kThreads / kSumLanes, kBoundsAtOnce = 64 * kThreads;

struct MomentsParameters {
    T* result;
    const T *x, *center;  // no center stands for 0
    T* squares;
    double number;  // eps, or the exponent
    int64_t kind, rows_in_block;
    ThreadNest<kRowOperands> kept;
    ThreadNest<1> reduced;
};

struct RowScratch {
    T first[kThreads], second[kThreads], pending[64];
    bool unsettled[kThreads];
};

// All threads of the block must make the same calls, and all get the same answers.
struct BlockRow {
    const MomentsParameters& p;
    RowScratch& scratch;
    const T* x;
    int64_t count;

    CONVDROP_METHOD T at(int64_t index) const {
        int64_t offset[1] = {};
        p.reduced.locate(index, offset);
        return x[offset[0]];
    }

    CONVDROP_METHOD Bounds<T> bounds(T enough) const {
        Bounds<T> found;
        ROLLED_FOR (int64_t first = 0; first < count && !holds(found, enough); first += kBoundsAtOnce) {
            ROLLED_FOR (int64_t i = first + threadIdx.x; i < least(first + kBoundsAtOnce, count); i += kThreads) {
                const T value = at(i);
                found = widened(found, value, value);
            }
            scratch.first[threadIdx.x] = found.least, scratch.second[threadIdx.x] = found.greatest;
            __syncthreads();
            ROLLED_FOR (int i = 0; i < least<int64_t>(kThreads, count); ++i)
                found = widened(found, scratch.first[i], scratch.second[i]);
            __syncthreads();
        }
        return found;
    }

    template <class Term>
    CONVDROP_METHOD T sum(Term term) const {
        const int64_t chunks = (count + kSumChunk - 1) / kSumChunk;
        ROLLED_FOR (int64_t first = 0; first < chunks; first += kChunksAtOnce) {
            const int64_t start = (first + threadIdx.x / kSumLanes) * kSumChunk, end = least(start + kSumChunk, count);
            T lane = 0;
            ROLLED_FOR (int64_t i = start + threadIdx.x % kSumLanes; i < end; i += kSumLanes) lane += term(at(i));
            scratch.first[threadIdx.x] = lane;
            __syncthreads();
            ROLLED_FOR (int own = 0; threadIdx.x == 0 && own < kChunksAtOnce && first + own < chunks; ++own)
                merge_in(scratch.pending, first + own, fold_lanes(scratch.first + own * kSumLanes));
            __syncthreads();
        }
        return merged(scratch.pending, chunks);
    }
};

// One thread calls `settle(row, offsets)`, which says whether the row's result is final. If not, the whole block calls `mend`.
// Requires: 1 <= rows_in_block <= kThreads.
template <class Settle, class Mend>
CONVDROP_INLINE void each_row(int64_t first_block, const MomentsParameters& p, RowScratch& scratch, Settle settle, Mend mend) {
    const int64_t first = (first_block + blockIdx.x) * p.rows_in_block;
    const int rows = int(least(p.rows_in_block, p.kept.count - first));
    if (int(threadIdx.x) < rows) {
        int64_t offsets[kRowOperands] = {};
        p.kept.locate(first + threadIdx.x, offsets);
        scratch.unsettled[threadIdx.x] = !settle(BlockRow{p, scratch, p.x + offsets[kRowElements], p.reduced.count}, offsets);
    }
    __syncthreads();
    ROLLED_FOR (int own = 0; own < rows; ++own) {
        if (!scratch.unsettled[own]) continue;
        int64_t offsets[kRowOperands] = {};
        p.kept.locate(first + own, offsets);
        mend(BlockRow{p, scratch, p.x + offsets[kRowElements], p.reduced.count}, offsets);
    }
}

// Thread 0 writes a row's mean only after a barrier that follows every read of it.
// Requires: `result` holds the rows' sums.
CONVDROP_KERNEL(take_means, MomentsParameters, kThreads, 1) {
    __shared__ RowScratch scratch;
    auto settle = [&](const BlockRow& row, const int64_t* at) {
        const T mean = p.result[at[kRowResult]] /= count_as<T>(row.count);
        const int64_t step = (row.count + kRowProbes - 1) / kRowProbes;
        Bounds<T> probed;
        ROLLED_FOR (int64_t i = 0; i < row.count && !holds(probed, mean); i += step) {
            const T value = row.at(i);
            probed = widened(probed, value, value);
        }
        return holds(probed, mean) && is_finite(mean);
    };
    each_row(first_block, p, scratch, settle, [&](const BlockRow& row, const int64_t* at) {
        const T mean = mean_of(row, p.result[at[kRowResult]]);
        if (threadIdx.x == 0) p.result[at[kRowResult]] = mean;
    });
}

// Requires: `squares` holds the plain sum of the squares about `center`, and `kind` is the Rescaling of squares or of cubes.
CONVDROP_KERNEL(rescale_squares, MomentsParameters, kThreads, 1) {
    __shared__ RowScratch scratch;
    auto settle = [&](const BlockRow& row, const int64_t* at) {
        p.result[at[kRowResult]] = 1;
        return squares_fit(Rescaling(p.kind), p.squares[at[kRowSquares]], T(p.number), count_as<T>(row.count));
    };
    each_row(first_block, p, scratch, settle, [&](const BlockRow& row, const int64_t* at) {
        const T center = p.center ? p.center[at[kRowCenter]] : T(0);
        const Rescaled<T> found = rescaled_squares(row, center, p.squares[at[kRowSquares]], T(p.number));
        if (threadIdx.x == 0) p.result[at[kRowResult]] = found.scale, p.squares[at[kRowSquares]] = found.squares;
    });
}

// Requires: `squares` holds the plain sum of the squares, which bounds the largest element on both sides.
CONVDROP_KERNEL(rescale_powers, MomentsParameters, kThreads, 1) {
    __shared__ RowScratch scratch;
    auto settle = [&](const BlockRow& row, const int64_t* at) {
        p.result[at[kRowResult]] = 1;
        return powers_surely_fit(p.squares[at[kRowSquares]], T(p.number), count_as<T>(row.count));
    };
    each_row(first_block, p, scratch, settle, [&](const BlockRow& row, const int64_t* at) {
        const T scale = scale_for_powers(row, T(p.number));
        if (threadIdx.x == 0) p.result[at[kRowResult]] = scale;
    });
}

}  // namespace convdrop

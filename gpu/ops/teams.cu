// A team is a warp, or a block of several, that works on one row. All its threads must make the same calls, and get the same answers.
#pragma once
#include "moments.h"
#include "common/strided.cu"

namespace convdrop {

static_assert(kSumLanes == 32, "a warp holds the lanes of one chunk");
constexpr int kWarpTeams = 4, kBlockWarps = 16;

template <int Count>
struct Sums {
    T at[Count];
};

// Step 2 of a sum in docs/numerics.md. Addition commutes, so every lane ends with lane 0's value.
CONVDROP_INLINE T folded(T lane) {
    UNROLLED_FOR (int half = 16; half > 0; half /= 2) lane += __shfl_xor_sync(~0u, lane, half);
    return lane;
}

// The sums of `terms(i)` over one chunk, by one warp. InFlight elements are loaded before any is added.
template <int Count, int InFlight, class Terms>
CONVDROP_INLINE Sums<Count> chunk_sums(int start, int end, Terms terms) {
    Sums<Count> sums{};
    ROLLED_FOR (int first = start + threadIdx.x % 32; first < end; first += 32 * InFlight) {
        Sums<Count> values[InFlight];
        UNROLLED_FOR (int j = 0; j < InFlight; ++j) values[j] = terms(least(first + 32 * j, end - 1));
        UNROLLED_FOR (int j = 0; j < InFlight; ++j)
            UNROLLED_FOR (int k = 0; k < Count; ++k) sums.at[k] = first + 32 * j < end ? sums.at[k] + values[j].at[k] : sums.at[k];
    }
    UNROLLED_FOR (int k = 0; k < Count; ++k) sums.at[k] = folded(sums.at[k]);
    return sums;
}

CONVDROP_INLINE Bounds<T> warp_bounds(Bounds<T> own) {
    ROLLED_FOR (int half = 16; half > 0; half /= 2) {
        const T least = __shfl_xor_sync(~0u, own.least, half), greatest = __shfl_xor_sync(~0u, own.greatest, half);
        own = widened(own, least, greatest);
    }
    return own;
}

// Requires: no sum is longer than one chunk.
struct WarpTeam {
    static constexpr int kSize = 32, kBlock = 32 * kWarpTeams;

    CONVDROP_INLINE int64_t row(int64_t first_block) { return (first_block + blockIdx.x) * kWarpTeams + threadIdx.x / 32; }
    CONVDROP_INLINE int member() { return threadIdx.x % 32; }
    CONVDROP_INLINE Bounds<T> joined(Bounds<T> own) { return warp_bounds(own); }

    template <int Count, int InFlight, class Terms>
    CONVDROP_INLINE Sums<Count> sums(int count, Terms terms) {
        return chunk_sums<Count, InFlight>(0, count, terms);
    }
};

struct BlockTeam {
    static constexpr int kSize = 32 * kBlockWarps, kBlock = kSize;

    struct Shared {
        T of_warps[2][kBlockWarps], pending[2][32];
    };
    CONVDROP_INLINE Shared& shared() {
        __shared__ Shared memory;
        return memory;
    }

    CONVDROP_INLINE int64_t row(int64_t first_block) { return first_block + blockIdx.x; }
    CONVDROP_INLINE int member() { return threadIdx.x; }

    CONVDROP_INLINE Bounds<T> joined(Bounds<T> own) {
        own = warp_bounds(own);
        auto& of_warps = shared().of_warps;
        if (threadIdx.x % 32 == 0) of_warps[0][threadIdx.x / 32] = own.least, of_warps[1][threadIdx.x / 32] = own.greatest;
        __syncthreads();
        ROLLED_FOR (int warp = 0; warp < kBlockWarps; ++warp) own = widened(own, of_warps[0][warp], of_warps[1][warp]);
        __syncthreads();
        return own;
    }

    // `pending` is only written after a barrier, so the reads at the end need none of their own.
    template <int Count, int InFlight, class Terms>
    CONVDROP_INLINE Sums<Count> sums(int count, Terms terms) {
        constexpr int kChunk = kSumChunk;
        const int chunks = (count + kChunk - 1) / kChunk, warp = threadIdx.x / 32;
        Shared& memory = shared();
        ROLLED_FOR (int first = 0; first < chunks; first += kBlockWarps) {
            if (const int start = (first + warp) * kChunk; start < count) {
                const auto own = chunk_sums<Count, InFlight>(start, least(start + kChunk, count), terms);
                UNROLLED_FOR (int k = 0; k < Count; ++k)
                    if (threadIdx.x % 32 == 0) memory.of_warps[k][warp] = own.at[k];
            }
            __syncthreads();
            ROLLED_FOR (int own = 0; threadIdx.x < Count && own < kBlockWarps && first + own < chunks; ++own)
                merge_in(memory.pending[threadIdx.x], first + own, memory.of_warps[threadIdx.x][own]);
            __syncthreads();
        }
        Sums<Count> sums;
        UNROLLED_FOR (int k = 0; k < Count; ++k) sums.at[k] = merged(memory.pending[k], chunks);
        return sums;
    }
};

}  // namespace convdrop

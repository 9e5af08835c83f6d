// Merges the chunks of two sums that reduce.cu took side by side. A warp takes each result, so one launch does for any count.
#pragma once
#include "ops/rows.cu"

namespace convdrop {

// The row of operands 0 and 1 holds their chunks. Only member 0 gets the sums.
// A warp's 32 chunks are a subtree of the merge. Zeros stand for missing ones, which changes nothing, as no chunk's sum is -0.
template <int Operands>
CONVDROP_INLINE Sums<2> merged_pair(const TeamRow<WarpTeam, Operands>& row) {
    __shared__ T pending_of_warps[kWarpTeams][2][32];
    auto& pending = pending_of_warps[threadIdx.x / 32];
    const int member = WarpTeam::member(), rounds = (row.count + 31) / 32;
    ROLLED_FOR (int round = 0; round < rounds; ++round) {
        const int chunk = 32 * round + member;
        UNROLLED_FOR (int k = 0; k < 2; ++k) {
            T sum = chunk < row.count ? row.element(k, row.operands.row.index(chunk)) : T(0);
            UNROLLED_FOR (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
            if (member == 0) merge_in(pending[k], round, sum);
        }
    }
    if (member != 0) return {};
    return {{merged(pending[0], rounds), merged(pending[1], rounds)}};
}

struct MergePairParameters {
    enum { kFirstChunks, kSecondChunks, kFirst, kSecond, kOperands };
    RowOperands<kOperands> operands;
};

// Requires: the sums lie apart from the chunks.
CONVDROP_INLINE void merge_pair(const TeamRow<WarpTeam, MergePairParameters::kOperands>& row, const MergePairParameters&) {
    const Sums<2> sums = merged_pair(row);
    if (WarpTeam::member() != 0) return;
    row.element(MergePairParameters::kFirst) = sums.at[0];
    row.element(MergePairParameters::kSecond) = sums.at[1];
}
CONVDROP_BY_TEAM(merge_pair_by_warp, merge_pair, MergePairParameters, WarpTeam)

}  // namespace convdrop

// The largest or the least element of each row. Nothing is added up, so one warp can take a row of any length.
#pragma once
#include "pooling.h"
#include "ops/rows.cu"

namespace convdrop {

struct ExtremeParameters {
    enum { kX, kOut, kOperands };
    int64_t largest;
    RowOperands<kOperands> operands;
};

// Finds the first element that no other beats. Its index is only there to choose between 0 and -0.
// Requires: no row is empty.
CONVDROP_KERNEL(extreme_by_warp, ExtremeParameters, WarpTeam::kBlock) {
    const int64_t number = WarpTeam::row(first_block);
    if (number >= p.operands.rows.count) return;
    int64_t starts[ExtremeParameters::kOperands] = {};
    p.operands.rows.locate(number, starts);
    const TeamRow<WarpTeam, ExtremeParameters::kOperands> row{p.operands, starts};
    int at = least(WarpTeam::member(), row.count - 1);
    T best = row.at(at);
    auto consider = [&](T value, int index) {
        const T own = p.largest ? best : -best, other = p.largest ? value : -value;
        if (beats(other, own) || (other == own && index < at)) best = value, at = index;
    };
    for (int i = WarpTeam::member() + 32; i < row.count; i += 32) consider(row.at(i), i);
    ROLLED_FOR (int half = 16; half > 0; half /= 2) {
        const T value = __shfl_xor_sync(~0u, best, half);
        consider(value, __shfl_xor_sync(~0u, at, half));
    }
    if (WarpTeam::member() == 0) row.element(ExtremeParameters::kOut) = best;
}

}  // namespace convdrop

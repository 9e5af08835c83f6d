// Softmax and its logarithm in one launch, with the bits of the operators that compose them.
#pragma once
#include "elementwise.h"
#include "ops/rows.cu"

namespace convdrop {

struct SoftmaxParameters {
    enum { kX, kOut, kTotals, kOperands };
    int64_t logarithm;
    T* powers;                        // with the strides of `out`, or null
    RowOperands<kOperands> operands;  // the totals may be null
};

// Requires: the results lie apart from `x`.
template <class Team>
CONVDROP_INLINE void softmax(const TeamRow<Team, SoftmaxParameters::kOperands>& row, const SoftmaxParameters& p) {
    using P = SoftmaxParameters;
    const T largest = row.bounds(not_a_number<T>()).greatest;
    const T total = row.sum([largest](T x) { return Operator_exp<T>::value(x - largest); });
    // The bounds leave NaN out. It makes the sum NaN, and so all the results, whatever their powers are.
    const T logarithm = p.logarithm ? Operator_log<T>::value(total) : T(0);
    if (row.has(P::kTotals) && Team::member() == 0) row.element(P::kTotals) = total;
    ROLLED_FOR (int i = Team::member(); i < row.count; i += Team::kSize) {
        const T shifted = row.at(i) - largest, power = Operator_exp<T>::value(shifted);
        const int64_t offset = row.starts[P::kOut] + p.operands.row.offset(p.operands.row.index(i), P::kOut);
        p.operands.first[P::kOut][offset] = p.logarithm ? shifted - logarithm : power / total;
        if (p.powers) p.powers[offset] = power;
    }
}
CONVDROP_BY_TEAMS(softmax, SoftmaxParameters)

}  // namespace convdrop

// What the Cython modules may ask of the kernels for sums. Bytes have none.
#pragma once
#include "ops/elementwise_kernels.h"

namespace convdrop {

struct SumKernels {
    // For the operators of CONVDROP_TERMS, on rows of any length. The result is the kSumLanes lanes of a sum.
    Operator add_terms[kOperatorCount];
    void (*accumulate)(char* total, const char* values, int64_t stride, int64_t count);
    void (*sum_chunk)(char* total, const char* values, int64_t count);
};

}  // namespace convdrop

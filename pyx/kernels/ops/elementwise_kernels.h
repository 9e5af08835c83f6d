// What the Cython modules may ask of the operators of include/elementwise.h.
#pragma once
#include "elementwise.h"
#include "kernels.h"

namespace convdrop {

// Three nested loops, innermost first, over a result and then its operands.
struct Box {
    char* data[1 + kMaxOperands];
    int64_t size[3], stride[1 + kMaxOperands][3];
    int64_t prefetch[2];  // the normalising operators and activations prefetch this far from each line of their result
};

// An operator needs rows of at least this many elements, dense in the result, and dense or broadcast in each operand.
// The result is exactly an operand, or apart from it.
constexpr int kShortestRow = 16;
typedef void (*Operator)(const Box* box);

#define CONVDROP_COUNT(...) +1
constexpr int kOperatorCount = 0 CONVDROP_ELEMENTWISE(CONVDROP_COUNT);
#define CONVDROP_NAME(types, Result, name, ...) #name,
constexpr const char* kOperatorNames[] = {CONVDROP_ELEMENTWISE(CONVDROP_NAME)};
#define CONVDROP_INDEX(types, Result, name, ...) kIndexOf_##name,
enum OperatorIndex { CONVDROP_ELEMENTWISE(CONVDROP_INDEX) };

struct ElementwiseKernels {
    Operator operators[kOperatorCount];
};

}  // namespace convdrop

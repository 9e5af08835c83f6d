// Compiled once for each instruction set.
#include "ops/elementwise_kernels.h"

#include "ops/operators.h"

namespace convdrop {
namespace {

template <class T>
constexpr ElementwiseKernels table() {
    ElementwiseKernels table = {};
#define CONVDROP_POINTER(types, Result, name, ...) table.operators[kIndexOf_##name] = operator_if_it_exists<Operator_##name, T>();
    CONVDROP_ELEMENTWISE(CONVDROP_POINTER)
    return table;
}

}  // namespace
}  // namespace convdrop

CONVDROP_DEFINE_FAMILY(ElementwiseKernels, elementwise)

// Compiled once for each instruction set.
#include "ops/sum_kernels.h"

#include "ops/map.h"
#include "ops/terms.h"

namespace convdrop {
namespace {

template <class T>
constexpr SumKernels table() {
    SumKernels table = {};
    using Wrapping = decltype(wrapping(T()));
    if constexpr (sizeof(T) > 1) {
        table.accumulate = accumulate<Wrapping>;
        table.sum_chunk = sum_chunk<Wrapping>;
    }
    if constexpr (kIsFloat<T>) {
#define CONVDROP_TERM(name) table.add_terms[kIndexOf_##name] = AddTerms<Operator_##name, T>::run;
        CONVDROP_TERMS(CONVDROP_TERM)
    }
    return table;
}

}  // namespace
}  // namespace convdrop

CONVDROP_DEFINE_FAMILY(SumKernels, sum)

// Compiled once for each instruction set.
#include "ops/sum_kernels.h"

#include "ops/chunk_sums.h"
#include "ops/extremes.h"
#include "ops/few_sums.h"
#include "ops/row_sums.h"

namespace convdrop {
namespace {

template <template <class> class Operation, class T>
constexpr TermKernels term_kernels() {
    using Sums = SumRows<Operation, T>;
    return {AddTerms<Operation, T>::run, Sums::along, Sums::across, Sums::some_lanes, kUsuallyDense<Operation>};
}

template <class T>
constexpr SumKernels table() {
    SumKernels table = {};
    using Wrapping = decltype(wrapping(T()));
    if constexpr (sizeof(T) > 1) {
        table.accumulate = accumulate<Wrapping>;
        table.sum_chunk = sum_chunk<Wrapping>;
    }
    if constexpr (kIsFloat<T>) {
#define CONVDROP_TERM(name) table.terms[kIndexOf_##name] = term_kernels<Operator_##name, T>();
        CONVDROP_TERMS(CONVDROP_TERM)
        table.maxima = extremes<T, true>;
        table.minima = extremes<T, false>;
        table.sum_few = sum_few<T>;
    }
    return table;
}

}  // namespace
}  // namespace convdrop

CONVDROP_DEFINE_FAMILY(SumKernels, sum)

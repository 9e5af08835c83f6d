// Compiled once for each instruction set.
#include "ops/copy_kernels.h"

#include "ops/copy.h"
#include "ops/indexing.h"

namespace convdrop {
namespace {

template <class T>
constexpr CopyKernels table() {
    CopyKernels table = {};
    table.pack = copy<T, true>;
    table.copy = copy<T, false>;
    table.gather = gather<T>;
    table.scatter = scatter<T, false>;
    table.scatter_add = scatter<decltype(wrapping(T())), true>;
    if constexpr (kIsFloat<T>) table.all_finite = all_finite<T>;
    return table;
}

}  // namespace
}  // namespace convdrop

CONVDROP_DEFINE_FAMILY(CopyKernels, copy)

// Compiled once for each instruction set.
#include "conv/direct_kernels.h"

#include "conv/direct.h"

namespace convdrop {
namespace {

template <class T>
constexpr DirectKernels table() {
    DirectKernels table = {};
    if constexpr (kIsFloat<T>) {
        table.direct = direct<T>;
    }
    return table;
}

}  // namespace
}  // namespace convdrop

CONVDROP_DEFINE_FAMILY(DirectKernels, direct)

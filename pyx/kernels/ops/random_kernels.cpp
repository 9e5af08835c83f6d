// Compiled once for each instruction set.
#include "ops/random_kernels.h"

#include "ops/random.h"

namespace convdrop {
namespace {

template <class T>
constexpr RandomKernels table() {
    RandomKernels table = {};
    if constexpr (kIsFloat<T>) {
        table.random_words = random_words;
        table.random_block = random_block;
        table.dropout_run = dropout_run<T>;
        table.dropout_select = dropout_select<T>;
        table.draw = draw<T>;
    }
    return table;
}

}  // namespace
}  // namespace convdrop

CONVDROP_DEFINE_FAMILY(RandomKernels, random)

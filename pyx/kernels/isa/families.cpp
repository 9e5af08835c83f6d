// Gathers the families of one instruction set. It runs only once the processor is known to have that set.
#include "isa/vector.h"

namespace convdrop::CONVDROP_ISA {

#define CONVDROP_DECLARE_TABLE(Table, name) const Table* name##_table(int type);
CONVDROP_FAMILIES(CONVDROP_DECLARE_TABLE)

template <class T>
static Kernels gathered() {
    constexpr int type = std::is_same_v<T, float> ? 0 : std::is_same_v<T, double> ? 1 : std::is_same_v<T, int64_t> ? 2 : 3;
#define CONVDROP_TABLE(Table, name) name##_table(type),
    return {sizeof(T), kLanes<T>, kMaskRegisters, CONVDROP_FAMILIES(CONVDROP_TABLE)};
}

const Kernels* kernels() {
    static const Kernels kKernels[] = {CONVDROP_FOR_EACH_TYPE(gathered)};
    return kKernels;
}

}  // namespace convdrop::CONVDROP_ISA

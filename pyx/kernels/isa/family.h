// How a family of kernels hands over its tables. Everything else in its source has internal linkage, or the linker could give
// one instruction set's code to another.
#pragma once
#include "kernels.h"

// The integer kernels gain nothing from vectors, so every instruction set uses the scalar ones.
#ifdef CONVDROP_HAS_INTEGERS
#define CONVDROP_FOR_EACH_TYPE(make) make<float>(), make<double>(), make<int64_t>(), make<uint8_t>()
#else
#define CONVDROP_FOR_EACH_TYPE(make) make<float>(), make<double>()
#endif

// After a `template <class T> constexpr Table table()`. `type` is a place in CONVDROP_FOR_EACH_TYPE.
#define CONVDROP_DEFINE_FAMILY(Table, name)                                 \
    namespace convdrop::CONVDROP_ISA {                                      \
    const Table* name##_table(int type) {                                   \
        static constexpr Table kTables[] = {CONVDROP_FOR_EACH_TYPE(table)}; \
        return &kTables[type];                                              \
    }                                                                       \
    }

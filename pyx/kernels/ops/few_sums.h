// Sums of 2, 4 or 8 elements, in the order in which a chunk's lanes are folded. A vector's lanes span the results.
#pragma once
#include "isa/vector.h"
#include "ops/elementwise_kernels.h"

namespace convdrop {
namespace {

// Step is how many elements apart neighbouring results read.
template <class T, int Count, int Step>
void sum_few_as(const Box box, const int64_t* offsets) {
    int64_t apart[Count];
    __builtin_memcpy(apart, offsets, sizeof apart);
    const auto add = [&](auto lane, char* out, const char* x, int64_t i) ALWAYS_INLINE {
        using X = decltype(lane);
        X terms[Count];
        UNROLLED_FOR (int k = 0; k < Count; ++k) {
            if constexpr (Step == 2 && !std::is_same_v<X, T>)
                terms[k] = load_alternate<X, 0, true>(x + apart[k] + i * Step * sizeof(T));
            else terms[k] = load<X>(x + apart[k] + i * Step * sizeof(T));
        }
        UNROLLED_FOR (int half = Count / 2; half > 0; half /= 2)
            UNROLLED_FOR (int k = 0; k < half; ++k) terms[k] += terms[k + half];
        // Lanes start at +0, which shows only if every term is -0.
        store(out + i * sizeof(T), terms[0] + lane);
    };
    for (int64_t k = 0; k < box.size[2]; ++k)
        for (int64_t j = 0; j < box.size[1]; ++j) {
            char* const out = box.data[0] + j * box.stride[0][1] + k * box.stride[0][2];
            const char* const x = box.data[1] + j * box.stride[1][1] + k * box.stride[1][2];
            if (box.size[0] < kLanes<T>) _Pragma("GCC unroll 1") for (int64_t i = 0; i < box.size[0]; ++i) add(T{}, out, x, i);
            else
                for (int64_t i = 0; i < box.size[0]; i += kLanes<T>) add(Vector<T>{}, out, x, smaller(i, box.size[0] - kLanes<T>));
        }
}

// Each result is the sum of the elements at `offsets` from its place in the operand.
// Preconditions: `count` is 2, 4 or 8. Loop 0 is dense in the result, and takes every element of the operand or every second one.
template <class T>
void sum_few(const Box* box, const int64_t* offsets, int count) {
    constexpr decltype(&sum_few_as<T, 2, 1>) kForms[][3] = {{sum_few_as<T, 2, 1>, sum_few_as<T, 4, 1>, sum_few_as<T, 8, 1>},
                                                            {sum_few_as<T, 2, 2>, sum_few_as<T, 4, 2>, sum_few_as<T, 8, 2>}};
    kForms[box->stride[1][0] != sizeof(T)][count / 4](*box, offsets);
}

}  // namespace
}  // namespace convdrop

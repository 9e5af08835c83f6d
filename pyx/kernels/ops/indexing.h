// Moves through a table of offsets.
#pragma once
#include "isa/vector.h"

namespace convdrop {
namespace {

template <class Row>
CONVDROP_INLINE void each_row(char* out, const char* a, const char* offsets, const Loop* loops, Row row) {
    const Loop middle = loops[1], outer = loops[2];
    for (int64_t k = 0; k < outer.size; ++k)
        for (int64_t j = 0; j < middle.size; ++j)
            row(out + k * outer.stride[0] + j * middle.stride[0], a + k * outer.stride[1] + j * middle.stride[1],
                offsets + k * outer.stride[2] + j * middle.stride[2]);
}

// Preconditions: each int64 offset leads to an element of the source, which lies apart from `out`.
template <class T>
void gather(char* out, const char* source, const char* offsets, const Loop* loops) {
    constexpr int64_t kSize = sizeof(T);
    const Loop inner = loops[0];
    const bool whole_rows = inner.stride[0] == kSize && inner.stride[1] == kSize && inner.stride[2] == 0;
    each_row(out, source, offsets, loops, [=](char* to, const char* from, const char* offset) {
        if (whole_rows) __builtin_memcpy(to, from + load<int64_t>(offset) * kSize, inner.size * kSize);
        else
            for (int64_t i = 0; i < inner.size; ++i)
                store(to + i * inner.stride[0],
                      load<T>(from + (i * inner.stride[1] + load<int64_t>(offset + i * inner.stride[2]) * kSize)));
    });
}

// Preconditions: each int64 offset leads to an element of `out`, which no other thread writes.
template <class T, bool Add>
void scatter(char* out, const char* values, const char* offsets, const Loop* loops) {
    constexpr int64_t kSize = sizeof(T);
    const Loop inner = loops[0];
    each_row(out, values, offsets, loops, [=](char* to, const char* from, const char* offset) {
        for (int64_t i = 0; i < inner.size; ++i) {
            char* target = to + (i * inner.stride[0] + load<int64_t>(offset + i * inner.stride[2]) * kSize);
            const T value = load<T>(from + i * inner.stride[1]);
            store<T>(target, Add ? load<T>(target) + value : value);
        }
    });
}

}  // namespace
}  // namespace convdrop

// Loops over two operands. The compiler vectorises the dense cases.
#pragma once
#include "isa/vector.h"

namespace convdrop {
namespace {

template <class Out, class A, class B, class Function>
CONVDROP_INLINE void map_row(char* out, int64_t out_stride, const char* a, int64_t a_stride, const char* b, int64_t b_stride,
                             int64_t count, Function function) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i)
        store<Out>(out + i * out_stride, function(load<A>(a + i * a_stride), load<B>(b + i * b_stride)));
}

// Preconditions: `out` is exactly `a` or `b`, or apart from them.
template <class Out, class A, class B, class Function>
CONVDROP_INLINE void map(char* out, const char* a, const char* b, const Loop* loops, Function function) {
    const Loop inner = loops[0], middle = loops[1], outer = loops[2];
    const bool dense_out = inner.stride[0] == sizeof(Out), dense_a = inner.stride[1] == sizeof(A),
               dense_b = inner.stride[2] == sizeof(B);
    for (int64_t k = 0; k < outer.size; ++k)
        for (int64_t j = 0; j < middle.size; ++j) {
            char* to = out + k * outer.stride[0] + j * middle.stride[0];
            const char* x = a + k * outer.stride[1] + j * middle.stride[1];
            const char* y = b + k * outer.stride[2] + j * middle.stride[2];
            if (dense_out && dense_a && dense_b) {
                map_row<Out, A, B>(to, sizeof(Out), x, sizeof(A), y, sizeof(B), inner.size, function);
            } else {
                map_row<Out, A, B>(to, inner.stride[0], x, inner.stride[1], y, inner.stride[2], inner.size, function);
            }
        }
}

}  // namespace
}  // namespace convdrop

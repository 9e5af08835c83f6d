// The three AVX-512 intrinsics that the kernels use, each as two of AVX2.
#pragma once
#include <immintrin.h>

template <class Half, class Whole, class Operation>
static inline Whole by_halves(Whole a, Whole b, Whole c, Operation operation) {
    union {
        Whole whole;
        Half half[2];
    } x = {a}, y = {b}, z = {c};
    for (int i = 0; i < 2; ++i) z.half[i] = operation(x.half[i], y.half[i], z.half[i]);
    return z.whole;
}

#define _mm512_fmadd_ps(a, b, c) by_halves<__m256>(a, b, c, [](auto x, auto y, auto z) { return _mm256_fmadd_ps(x, y, z); })
#define _mm512_fmadd_pd(a, b, c) by_halves<__m256d>(a, b, c, [](auto x, auto y, auto z) { return _mm256_fmadd_pd(x, y, z); })
#define _mm512_maskz_mul_epu32(all, a, b) by_halves<__m256i>(a, b, a, [](auto x, auto y, auto) { return _mm256_mul_epu32(x, y); })

// The AVX-512 intrinsics that the kernels use, each as two of AVX2 or lane by lane.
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

template <class Whole>
static inline Whole load_lanes(unsigned mask, const void* from) {
    Whole whole = {};
    const unsigned size = sizeof whole[0];
    for (unsigned i = 0; i < sizeof whole / size; ++i)
        if (mask >> i & 1) __builtin_memcpy((char*)&whole + i * size, (const char*)from + i * size, size);
    return whole;
}

template <class Whole>
static inline void store_lanes(void* to, unsigned mask, Whole whole) {
    const unsigned size = sizeof whole[0];
    for (unsigned i = 0; i < sizeof whole / size; ++i)
        if (mask >> i & 1) __builtin_memcpy((char*)to + i * size, (char*)&whole + i * size, size);
}

#define _mm512_maskz_loadu_ps load_lanes<__m512>
#define _mm512_maskz_loadu_pd load_lanes<__m512d>
#define _mm256_maskz_loadu_ps load_lanes<__m256>
#define _mm256_maskz_loadu_pd load_lanes<__m256d>
#define _mm256_mask_storeu_ps store_lanes
#define _mm256_mask_storeu_pd store_lanes
#define _mm512_mask_storeu_ps store_lanes
#define _mm512_mask_storeu_pd store_lanes
#define _mm512_fmadd_ps(a, b, c) by_halves<__m256>(a, b, c, [](auto x, auto y, auto z) { return _mm256_fmadd_ps(x, y, z); })
#define _mm512_fmadd_pd(a, b, c) by_halves<__m256d>(a, b, c, [](auto x, auto y, auto z) { return _mm256_fmadd_pd(x, y, z); })
#define _mm512_maskz_mul_epu32(all, a, b) by_halves<__m256i>(a, b, a, [](auto x, auto y, auto) { return _mm256_mul_epu32(x, y); })

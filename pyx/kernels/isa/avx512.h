// AVX-512. Without BW and DQ, GCC does not keep masks in their registers. VL gives half vectors all 32 registers.
#include <immintrin.h>

#include "contract.h"

#define CONVDROP_ISA avx512

namespace convdrop {
namespace {

constexpr int kVectorBytes = 64, kRegisters = 32, kMaskRegisters = 7, kPhiloxStreams = 4;

CONVDROP_INLINE __m512 fma(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }
CONVDROP_INLINE __m512d fma(__m512d a, __m512d b, __m512d c) { return _mm512_fmadd_pd(a, b, c); }
CONVDROP_INLINE __m256 fma(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }
CONVDROP_INLINE __m256d fma(__m256d a, __m256d b, __m256d c) { return _mm256_fmadd_pd(a, b, c); }

template <class V>
CONVDROP_INLINE V load_masked(const void* from, uint16_t mask) {
    if constexpr (sizeof(V) == 64 && sizeof(V{}[0]) == 4) return _mm512_maskz_loadu_ps(mask, from);
    else if constexpr (sizeof(V) == 64) return _mm512_maskz_loadu_pd(mask, from);
    else if constexpr (sizeof(V{}[0]) == 4) return _mm256_maskz_loadu_ps(mask, from);
    else return _mm256_maskz_loadu_pd(mask, from);
}
CONVDROP_INLINE void store_masked(void* to, uint16_t mask, __m512 value) { _mm512_mask_storeu_ps(to, mask, value); }
CONVDROP_INLINE void store_masked(void* to, uint16_t mask, __m512d value) { _mm512_mask_storeu_pd(to, mask, value); }
CONVDROP_INLINE void store_masked(void* to, uint16_t mask, __m256 value) { _mm256_mask_storeu_ps(to, mask, value); }
CONVDROP_INLINE void store_masked(void* to, uint16_t mask, __m256d value) { _mm256_mask_storeu_pd(to, mask, value); }

// The unmasked form is the same instruction, but makes GCC 12 warn.
template <class V>
CONVDROP_INLINE V multiply_low(V a, V b) {
    return V(_mm512_maskz_mul_epu32(0xFF, __m512i(a), __m512i(b)));
}

}  // namespace
}  // namespace convdrop

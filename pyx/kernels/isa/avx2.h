// AVX2 with FMA.
#include <immintrin.h>

#include "contract.h"

#define CONVDROP_ISA avx2

namespace convdrop {
namespace {

constexpr int kVectorBytes = 32, kRegisters = 16, kMaskRegisters = 0, kPhiloxStreams = 4;

CONVDROP_INLINE __m256 fma(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }
CONVDROP_INLINE __m256d fma(__m256d a, __m256d b, __m256d c) { return _mm256_fmadd_pd(a, b, c); }
template <class V>
CONVDROP_INLINE V multiply_low(V a, V b) {
    return V(_mm256_mul_epu32(__m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace convdrop

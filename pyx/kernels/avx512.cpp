// AVX-512F. Transposes stay 32 bytes wide: they then also fit eight channels.
#include <immintrin.h>

#include "contract.h"

namespace convdrop {
namespace {

constexpr int kVectorBytes = 64, kRegisters = 32, kShuffleBytes = 32, kPhiloxStreams = 4;

CONVDROP_INLINE __m512 fma(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }
CONVDROP_INLINE __m512d fma(__m512d a, __m512d b, __m512d c) { return _mm512_fmadd_pd(a, b, c); }
// The unmasked form is the same instruction, but makes GCC 12 warn.
template <class V>
CONVDROP_INLINE V multiply_low(V a, V b) {
    return V(_mm512_maskz_mul_epu32(0xFF, __m512i(a), __m512i(b)));
}

}  // namespace
}  // namespace convdrop

#include "table.h"

const convdrop::Kernels convdrop::kAvx512Kernels[2] = {kernel_table<float>(), kernel_table<double>()};

// NEON on AArch64.
#include <arm_neon.h>

#include "contract.h"

#define CONVDROP_ISA neon

namespace convdrop {
namespace {

constexpr int kVectorBytes = 16, kRegisters = 32, kMaskRegisters = 0, kPhiloxStreams = 4;

CONVDROP_INLINE float32x4_t fma(float32x4_t a, float32x4_t b, float32x4_t c) { return vfmaq_f32(c, a, b); }
CONVDROP_INLINE float64x2_t fma(float64x2_t a, float64x2_t b, float64x2_t c) { return vfmaq_f64(c, a, b); }
template <class V>
CONVDROP_INLINE V multiply_low(V a, V b) {
    return V(vmull_u32(vmovn_u64(uint64x2_t(a)), vmovn_u64(uint64x2_t(b))));
}

}  // namespace
}  // namespace convdrop

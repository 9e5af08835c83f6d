// Any processor: vectors of one lane. Without an FMA instruction, libm computes the same IEEE operation.
#include "contract.h"

#define CONVDROP_ISA scalar
#define CONVDROP_HAS_INTEGERS

namespace convdrop {
namespace {

constexpr int kVectorBytes = 0, kRegisters = 16, kMaskRegisters = 0, kPhiloxStreams = 2;

CONVDROP_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
CONVDROP_INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
CONVDROP_INLINE uint64_t multiply_low(uint64_t a, uint64_t b) { return uint64_t(uint32_t(a)) * uint32_t(b); }

}  // namespace
}  // namespace convdrop

// The constants of docs/numerics.md. Changing one changes results, and so NUMERICS_VERSION.
#pragma once
#include <stdint.h>

// Internal linkage: each instruction set gets its own copy, so the linker cannot hand one to another.
#ifdef __CUDACC__
#define CONVDROP_INLINE static __device__ __forceinline__
#define CONVDROP_RARE static __device__ __noinline__
#define CONVDROP_CONSTANTS static __device__ const
#else
#define CONVDROP_INLINE static inline __attribute__((always_inline))
#define CONVDROP_RARE static __attribute__((noinline, cold, unused))
#define CONVDROP_CONSTANTS static const
#endif

namespace convdrop {

constexpr int64_t kWeightGradChunk = 512;
constexpr int64_t kSumChunk = 4096;
constexpr int64_t kSumLanes = 32;
constexpr int64_t kLongestChain = 65536;

CONVDROP_INLINE float square_root(float x) { return __builtin_sqrtf(x); }
CONVDROP_INLINE double square_root(double x) { return __builtin_sqrt(x); }
CONVDROP_INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
CONVDROP_INLINE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }

template <class To, class From>
CONVDROP_INLINE To same_bits(From value) {
    static_assert(sizeof(To) == sizeof(From));
    To result;
    __builtin_memcpy(&result, &value, sizeof result);
    return result;
}

CONVDROP_INLINE uint32_t bits_of(float x) { return same_bits<uint32_t>(x); }
CONVDROP_INLINE uint64_t bits_of(double x) { return same_bits<uint64_t>(x); }

}  // namespace convdrop

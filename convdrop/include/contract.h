// The constants of docs/numerics.md. Changing one changes results, and so NUMERICS_VERSION.
#pragma once
#include <stdint.h>

// Internal linkage: each instruction set gets its own copy, so the linker cannot hand one to another.
#ifdef __CUDACC__
#define CONVDROP_INLINE static __device__ __forceinline__
#else
#define CONVDROP_INLINE static inline __attribute__((always_inline))
#endif

namespace convdrop {

constexpr int64_t kWeightGradChunk = 512;
constexpr int64_t kSumChunk = 4096;
constexpr int64_t kSumLanes = 32;

CONVDROP_INLINE float square_root(float x) { return __builtin_sqrtf(x); }
CONVDROP_INLINE double square_root(double x) { return __builtin_sqrt(x); }

}  // namespace convdrop

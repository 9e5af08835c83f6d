// Operations on vectors for which the compiler's vector extension has no quick form.
#pragma once
#include "isa/vector.h"

namespace convdrop {
namespace {

// a < b ? a : b. So a NaN in either gives b.
template <class V>
CONVDROP_INLINE V min_or_second(V a, V b) {
#if defined(__AVX512F__)
    // The unmasked forms are the same instructions, but make GCC 12 warn.
    if constexpr (sizeof(V) == 64 && std::is_same_v<V, Vector<float>>) return _mm512_maskz_min_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
    if constexpr (sizeof(V) == 32 && std::is_same_v<V, Vector<float>>) return _mm256_min_ps(a, b);
#endif
    return a < b ? a : b;
}

// a > b ? a : b
template <class V>
CONVDROP_INLINE V max_or_second(V a, V b) {
#if defined(__AVX512F__)
    if constexpr (sizeof(V) == 64 && std::is_same_v<V, Vector<float>>) return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
    if constexpr (sizeof(V) == 32 && std::is_same_v<V, Vector<float>>) return _mm256_max_ps(a, b);
#endif
    return a > b ? a : b;
}

template <class T>
struct LaneNumbers {
    T values[kLanes<T>] = {};
    constexpr LaneNumbers() {
        for (int lane = 0; lane < kLanes<T>; ++lane) values[lane] = T(lane);
    }
};

// The first `count` lanes of a vector, where 0 <= count <= kLanes. No memory past them is touched.
template <class T>
struct FirstLanes {
    using V = Vector<T>;
    static constexpr LaneNumbers<T> kNumbers = {};
    int count;

    ALWAYS_INLINE auto mask() const { return convdrop::load<V>(kNumbers.values) < T(count); }

    // The other lanes are +0.
    ALWAYS_INLINE V load(const char* from) const {
        if constexpr (kMaskRegisters > 0) return load_masked<V>(from, LaneMask((1u << count) - 1));
#ifdef __AVX2__
        else if constexpr (sizeof(V) == 32) return V(_mm256_maskload_ps(reinterpret_cast<const float*>(from), __m256i(mask())));
#endif
        else {
            T values[kLanes<T>];
            for (int lane = 0; lane < kLanes<T>; ++lane)
                values[lane] = lane < count ? convdrop::load<T>(from + lane * sizeof(T)) : T(0);
            return convdrop::load<V>(values);
        }
    }
};

}  // namespace
}  // namespace convdrop

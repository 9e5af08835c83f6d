// What every kernel does with a complete sum before it stores it: the bias, and then the stages of an Epilogue.
#pragma once
#include "conv/epilogue.h"
#include "isa/vector.h"

namespace convdrop {
namespace {

// The contract is (sum + 0) + bias, which this equals. Its second addition is the only one that waits for the sum.
template <class V>
CONVDROP_INLINE V with_bias(V sum, V bias) {
    return sum + (bias + V{});
}

// The first `bytes` of a vector. With Whole, that is all of it.
template <class T, bool Whole>
struct Part {
    using V = Vector<T>;
    int64_t bytes;

    ALWAYS_INLINE LaneMask mask() const { return (1u << bytes / sizeof(T)) - 1; }

    ALWAYS_INLINE V read(const char* from) const {
        if constexpr (Whole) return load<V>(from);
        else if constexpr (kMaskRegisters > 0) return load_masked<V>(from, mask());
        V value = {};
        __builtin_memcpy(&value, from, bytes);
        return value;
    }

    ALWAYS_INLINE void write(char* to, V value) const {
        if constexpr (Whole) store(to, value);
        else if constexpr (kMaskRegisters > 0) store_masked(to, mask(), value);
        else __builtin_memcpy(to, &value, bytes);
    }
};

// `bound > value ? bound : value`, or with `<`. x86 has exactly these as instructions, but GCC does not find them.
template <bool Lower, class V>
CONVDROP_INLINE V bounded(V value, V bound) {
#if defined(__x86_64__) && defined(__AVX2__)
#ifndef __AVX512F__
    if constexpr (sizeof(V) == 32)
#endif
        if constexpr (!std::is_arithmetic_v<V>) {
            constexpr bool kSingle = sizeof(V{}[0]) == 4;
            if constexpr (Lower && kSingle) asm("vmaxps %0, %1, %0" : "+v"(value) : "v"(bound));
            else if constexpr (Lower) asm("vmaxpd %0, %1, %0" : "+v"(value) : "v"(bound));
            else if constexpr (kSingle) asm("vminps %0, %1, %0" : "+v"(value) : "v"(bound));
            else asm("vminpd %0, %1, %0" : "+v"(value) : "v"(bound));
            return value;
        }
#endif
    return (Lower ? bound > value : bound < value) ? bound : value;
}

// An Epilogue's operands for one vector of channels, in registers. Each stage is an operator of include/elementwise.h.
template <class T>
struct Stages {
    using V = Vector<T>;
    V mean, scale, shift, low, high;

    template <bool Whole>
    ALWAYS_INLINE void load_affine(const Epilogue& epilogue, int64_t channel, Part<T, Whole> part) {
        auto operand = [&](int index) ALWAYS_INLINE { return part.read(epilogue.affine[index] + (channel & epilogue.varies[index])); };
        mean = operand(0), scale = operand(1), shift = operand(2);
    }
    ALWAYS_INLINE void load_limits(const Epilogue& epilogue) { low = load<V>(epilogue.limits[0]), high = load<V>(epilogue.limits[1]); }

    ALWAYS_INLINE V normalized(V value) const { return fma(value - mean, scale, shift); }

    template <int Kind>
    ALWAYS_INLINE V activated(V value) const {
        if constexpr (Kind == kRelu) return bounded<true>(value, V{}) + V{};
        else if constexpr (Kind == kClamp) return bounded<false>(bounded<true>(value, low), high);
        else if constexpr (Kind == kLeak) return value > V{} ? value : value * low;
        else return value;
    }
};

// Finishes a few vectors of the same channels in registers. The epilogue has no residual.
template <class T, int Count>
CONVDROP_INLINE void apply_epilogue(Vector<T> (&values)[Count], const Epilogue& epilogue, int64_t channel) {
    Stages<T> stages;
    if (epilogue.normalizes) {
        stages.load_affine(epilogue, channel, Part<T, true>{});
        UNROLLED_FOR (int i = 0; i < Count; ++i) values[i] = stages.normalized(values[i]);
    }
    stages.load_limits(epilogue);
    if (epilogue.activation == kClamp) {
        UNROLLED_FOR (int i = 0; i < Count; ++i) values[i] = stages.template activated<kClamp>(values[i]);
    } else if (epilogue.activation == kRelu) {
        UNROLLED_FOR (int i = 0; i < Count; ++i) values[i] = stages.template activated<kRelu>(values[i]);
    } else if (epilogue.activation == kLeak) {
        UNROLLED_FOR (int i = 0; i < Count; ++i) values[i] = stages.template activated<kLeak>(values[i]);
    }
}

}  // namespace
}  // namespace convdrop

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

    // Without masks, a part moves in pieces of fixed sizes: a call to memcpy would take longer than the tile's products.
    ALWAYS_INLINE V read(const char* from) const {
        if constexpr (Whole) {
            return load<V>(from);
        } else if constexpr (kMaskRegisters > 0) {
            return load_masked<V>(from, mask());
        } else {
            V value = {};
            UNROLLED_FOR (int lane = 0; lane < kLanes<T> - 1; ++lane) {
                if (lane * int64_t(sizeof(T)) == bytes) break;
                value[lane] = load<T>(from + lane * sizeof(T));
            }
            return value;
        }
    }

    ALWAYS_INLINE void write(char* to, V value) const {
        if constexpr (Whole) {
            store(to, value);
        } else if constexpr (kMaskRegisters > 0) {
            store_masked(to, mask(), value);
        } else {
            const char* from = reinterpret_cast<const char*>(&value);
            UNROLLED_FOR (int piece = sizeof(V) / 2; piece >= int(sizeof(T)); piece /= 2)
                if (bytes & piece) __builtin_memcpy(to, from, piece), to += piece, from += piece;
        }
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

// Applies an epilogue to a tile of biased sums in registers. Column j is the vector of channels that starts `channel` + j vectors on,
// and `place(j, p)` is where a value will be stored. All the residuals are read before any of those stores, whose addresses often
// have the same low bits, so that no load waits for one.
template <class T, int Width, int Points, class Place>
CONVDROP_INLINE void apply_epilogue(Vector<T> (&values)[Width][Points], const Epilogue& epilogue, int64_t channel, Place place) {
    using V = Vector<T>;
    Stages<T> stages;
    auto activate = [&](auto kind) ALWAYS_INLINE {
        stages.load_limits(epilogue);
        UNROLLED_FOR (int j = 0; j < Width; ++j)
            UNROLLED_FOR (int p = 0; p < Points; ++p) values[j][p] = stages.template activated<kind.value>(values[j][p]);
    };
    if (epilogue.normalizes) {
        UNROLLED_FOR (int j = 0; j < Width; ++j) {
            stages.load_affine(epilogue, channel + j * sizeof(V), Part<T, true>{});
            UNROLLED_FOR (int p = 0; p < Points; ++p) values[j][p] = stages.normalized(values[j][p]);
        }
    }
    if (epilogue.adds_residual) {
        UNROLLED_FOR (int p = 0; p < Points; ++p)
            UNROLLED_FOR (int j = 0; j < Width; ++j) values[j][p] += load<V>(place(j, p) + epilogue.residual);
    }
    if (epilogue.activation == kClamp) activate(std::integral_constant<int, kClamp>{});
    else if (epilogue.activation == kRelu) activate(std::integral_constant<int, kRelu>{});
    else if (epilogue.activation == kLeak) activate(std::integral_constant<int, kLeak>{});
}

}  // namespace
}  // namespace convdrop

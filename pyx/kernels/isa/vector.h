// Vector types and moves, on the compiler's vector extension. The build puts one instruction set's header in front of each
// kernel's source. It defines:
//   kVectorBytes (0 for scalars), kRegisters, kMaskRegisters, kPhiloxStreams,
//   fma(a, b, c) for both types, and multiply_low(a, b) of the low halves of 64-bit lanes.
// With mask registers, it also defines load_masked, which gives +0 in the other lanes, and store_masked;
// and those two and fma take half vectors too.
#pragma once
#include <type_traits>
#include <utility>

#include "arithmetic.h"
#include "isa/family.h"

namespace convdrop {
namespace {

template <class T, int Bytes>
struct VectorOf {
    typedef T Type __attribute__((vector_size(Bytes)));
};
template <class T>
struct VectorOf<T, 0> {
    typedef T Type;
};

template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::Type;

template <class T>
constexpr int kLanes = sizeof(Vector<T>) / sizeof(T);

template <class T>
using Bits = std::conditional_t<sizeof(T) == 1, uint8_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

template <class V>
CONVDROP_INLINE V load_masked(const void* from, LaneMask mask);

template <class V>
CONVDROP_INLINE V load(const void* from) {
    V value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class V>
CONVDROP_INLINE void store(void* to, V value) {
    __builtin_memcpy(to, &value, sizeof value);
}

// A vector from memory, or one element in every lane.
template <class T, bool Broadcast>
CONVDROP_INLINE Vector<T> fetch(const char* from) {
    if constexpr (Broadcast) return load<T>(from) - Vector<T>{};
    else return load<Vector<T>>(from);
}

template <class Order, class V, int... Lane>
CONVDROP_INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Order::source(Lane, sizeof...(Lane), 16 / sizeof a[0])...);
#else
    return __builtin_shuffle(a, b, Vector<Bits<decltype(a[0])>, sizeof a>{Order::source(Lane, sizeof...(Lane), 16 / sizeof a[0])...});
#endif
}

// Lane i of the result is lane Order::source(i, lanes, lanes in 16 bytes) of a and b end to end.
template <class Order, class V>
CONVDROP_INLINE V shuffle(V a, V b) {
    return shuffle<Order>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// Interleaves the low or high halves of each 16 bytes: one instruction on every processor.
template <int Half>
struct ZipWithin16 {
    static constexpr unsigned source(int i, int lanes, int part) {
        return i / part * part + Half * part / 2 + i % part / 2 + i % 2 * lanes;
    }
};

template <int Half>
struct Zip {
    static constexpr unsigned source(int i, int lanes, int) { return Half * lanes / 2 + i / 2 + i % 2 * lanes; }
};

// Lanes By, By + 1, ... of two vectors end to end. A negative By counts from the second vector.
template <int By>
struct Shift {
    static constexpr unsigned source(int i, int lanes, int) { return i + By + (By < 0) * lanes; }
};

// Two separate halves as one vector.
template <class V>
CONVDROP_INLINE V load_halves(const char* low, const char* high) {
#ifdef __AVX512F__
    if constexpr (sizeof(V) == 64)
        return V(_mm512_maskz_inserti64x4(0xFF, _mm512_castsi256_si512(load<__m256i>(low)), load<__m256i>(high), 1));
#endif
#ifdef __AVX2__
    if constexpr (sizeof(V) == 32)
        return V(_mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(low)), load<__m128i>(high), 1));
#endif
    const char* halves[2] = {low, high};
    V joined;
    for (int half = 0; half < 2; ++half)
        __builtin_memcpy(reinterpret_cast<char*>(&joined) + sizeof(V) / 2 * half, halves[half], sizeof(V) / 2);
    return joined;
}

// Every second 16 bytes of a and b end to end, from First.
template <int First>
struct Alternate16 {
    static constexpr unsigned source(int i, int, int part) { return (i / part * 2 + First) * part + i % part; }
};

// Every second lane of each Part lanes of a, from First, then the same of b, from Second.
template <int Part, int First, int Second>
struct Alternate {
    static constexpr unsigned source(int i, int lanes, int) {
        return i / Part * Part + (i % Part < Part / 2 ? 2 * (i % Part) + First : lanes + 2 * (i % Part) - Part + Second);
    }
};

// Elements First, First + 2, ... from `at`. With Back, nothing past the last of them is read.
template <class V, int First, bool Back = false>
CONVDROP_INLINE V load_alternate(const char* at) {
    constexpr int size = sizeof(V{}[0]), back = Back * size;
    if constexpr (sizeof(V) == 32)  // AVX2 shuffles quickly only within each half.
        return shuffle<Alternate<16 / size, First, First + Back>>(load_halves<V>(at, at + 32),
                                                                  load_halves<V>(at + 16 - back, at + 48 - back));
    else return shuffle<Alternate<sizeof(V) / size, First, First + Back>>(load<V>(at), load<V>(at + sizeof(V) - back));
}

// Fixed pointers and one shared offset are the cheapest addresses. Left alone, the compiler regroups the sums.
template <class Integer>
CONVDROP_INLINE void keep_as_is(Integer& value) {
    asm("" : "+r"(value));
}

// Otherwise the compiler folds the load into each FMA that uses it.
template <class V>
CONVDROP_INLINE void keep_in_register(V& value) {
#if defined(__x86_64__)
    asm("" : "+v"(value));
#endif
}

}  // namespace
}  // namespace convdrop

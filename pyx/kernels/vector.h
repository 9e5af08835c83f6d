// Vector types and moves, on the compiler's vector extension. An instruction set's file defines,
// before it includes table.h:
//   kVectorBytes (0 for scalars), kRegisters, kShuffleBytes, kPhiloxStreams,
//   fma(a, b, c) for both types, and multiply_low(a, b) of the low halves of 64-bit lanes.
#pragma once
#include <type_traits>
#include <utility>

#include "kernels.h"

#define CONVDROP_UNROLL _Pragma("GCC unroll 32")
#define CONVDROP_LAMBDA __attribute__((always_inline))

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
    using Index = std::conditional_t<sizeof a[0] == 4, uint32_t, uint64_t>;
    return __builtin_shuffle(a, b, Vector<Index, sizeof a>{Order::source(Lane, sizeof...(Lane), 16 / sizeof a[0])...});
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

template <int First>
struct Alternate {
    static constexpr unsigned source(int i, int, int) { return 2 * i + First; }
};

// Otherwise the compiler folds the load into each FMA that uses it.
template <class V>
CONVDROP_INLINE void keep_in_register(V& value) {
#if defined(__x86_64__)
    asm("" : "+v"(value));
#endif
}

CONVDROP_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

}  // namespace
}  // namespace convdrop

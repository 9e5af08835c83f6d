// What every kernel uses: its place in the grid, index arithmetic, and loads of quads, which are four elements.
// Parameter structs have no padding between their fields, which are in the order in which convdrop/_backend/cuda/ packs them.
// The planners there read the limits that they need, such as kThreads, from this text: write each as a plain integer.
// Every kernel requires a one-dimensional grid, blocks of exactly its launch bound, and operands aligned to their elements.
#pragma once
#include "contract.h"

// A grid that is too large for one launch takes several, each told its `first_block`.
#define CONVDROP_KERNEL(name, Parameters, ...) \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(int64_t first_block, const __grid_constant__ Parameters p)
#define CONVDROP_METHOD __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for  // nvcc would unroll it, at the cost of registers

namespace convdrop {

using T = CONVDROP_DTYPE;
constexpr int kThreads = 256;  // in a block, except in the tiled kernels and the teams
static_assert(kThreads % 32 == 0, "a block is whole warps");

CONVDROP_INLINE int64_t thread_number(int64_t first_block) { return (first_block + blockIdx.x) * kThreads + threadIdx.x; }

CONVDROP_INLINE unsigned small_thread_number(int64_t first_block) {
    return (unsigned(first_block) + blockIdx.x) * kThreads + threadIdx.x;
}

template <class Integer>
CONVDROP_INLINE Integer least(Integer a, Integer b) {
    return a < b ? a : b;
}

CONVDROP_INLINE bool within(int64_t index, int64_t size) { return uint64_t(index) < uint64_t(size); }

// A GPU has no integer division, so it multiplies (Granlund and Montgomery, 1994). Dividends are from 0 to 2^63 - 1.
struct Divisor {
    int64_t value;
    uint64_t magic;
    int64_t shift;

    CONVDROP_METHOD int64_t quotient(int64_t number) const { return (__umul64hi(number, magic) + number) >> int(shift); }

    // Removes the last digit of `number`, in this base, and returns it.
    CONVDROP_METHOD int64_t take(int64_t& number) const {
        int64_t whole = number;
        number = quotient(whole);
        return whole - number * value;
    }
};

// Likewise for dividends below 2^31, in a quarter of the instructions.
struct SmallDivisor {
    unsigned value, magic, shift;

    CONVDROP_METHOD unsigned take(unsigned& number) const {
        unsigned whole = number;
        number = (__umulhi(whole, magic) + whole) >> shift;
        return whole - number * value;
    }
};

template <class Element>
struct alignas(sizeof(Element) < 4 ? 4 * sizeof(Element) : 16) QuadOf {
    Element at[4];
};
using Quad = QuadOf<T>;

template <class Element>
CONVDROP_INLINE bool is_vector(const Element* first, int64_t step, int count) {
    return step == 1 && count >= 4 && uint64_t(first) % alignof(QuadOf<Element>) == 0;
}

// Up to four elements. Those past `count` are zero, and are not read.
template <class Element>
CONVDROP_INLINE QuadOf<Element> gather_quad(const Element* first, int64_t step, int count) {
    QuadOf<Element> quad;
    UNROLLED_FOR (int i = 0; i < 4; ++i, first += step) quad.at[i] = i < count ? *first : Element(0);
    return quad;
}

// As gather_quad, but in one access where the four are adjacent and aligned.
template <class Element>
CONVDROP_INLINE QuadOf<Element> load_quad(const Element* first, int64_t step, int count) {
    if (is_vector(first, step, count)) return *(const QuadOf<Element>*)first;
    return gather_quad(first, step, count);
}

template <class Element>
CONVDROP_INLINE void store_quad(Element* first, int64_t step, int count, const QuadOf<Element>& quad) {
    if (is_vector(first, step, count)) {
        *(QuadOf<Element>*)first = quad;
        return;
    }
    UNROLLED_FOR (int i = 0; i < 4; ++i)
        if (i < count) first[i * step] = quad.at[i];
}

template <class Element>
CONVDROP_INLINE Quad converted(const QuadOf<Element>& quad) {
    return {{T(quad.at[0]), T(quad.at[1]), T(quad.at[2]), T(quad.at[3])}};
}

// How many elements a quad has, if `left` remain.
CONVDROP_INLINE int quad_count(int64_t left) { return int(least<int64_t>(left, 4)); }

// A loop nest over several operands, innermost axis first.
template <int Operands>
struct ThreadNest {
    int64_t count, rank;
    struct {
        Divisor size;
        int64_t strides[Operands];
    } axes[CONVDROP_MAX_RANK];

    // Adds to `offsets` those of the nest's element number `index`.
    CONVDROP_METHOD void locate(int64_t index, int64_t (&offsets)[Operands]) const {
        ROLLED_FOR (int axis = 0; axis < int(rank); ++axis) {
            int64_t digit = axis + 1 < int(rank) ? axes[axis].size.take(index) : index;
            UNROLLED_FOR (int i = 0; i < Operands; ++i) offsets[i] += digit * axes[axis].strides[i];
        }
    }
};

// An axis that threads take four elements at a time.
template <int Operands>
struct QuadAxis {
    int64_t size;
    Divisor quads;
    int64_t strides[Operands];

    // Takes this axis's digit from `index`, adds it to `offsets`, and returns the quad's length.
    CONVDROP_METHOD int take(int64_t& index, int64_t (&offsets)[Operands]) const {
        int64_t start = 4 * quads.take(index);
        UNROLLED_FOR (int i = 0; i < Operands; ++i) offsets[i] += start * strides[i];
        return quad_count(size - start);
    }
};

}  // namespace convdrop

// One operator or a chain of them on strided floats, with 32-bit indices. A thread finds its quad's place once.
#pragma once
#include "ops/interpreter.cu"

namespace convdrop {

constexpr int kChainRank = 4, kChainArrays = 12;

struct ChainParameters {
    Code code;
    void* arrays[kChainArrays];
    unsigned threads, inner_size;
    unsigned flags;                      // a bit for each array of Flags
    SmallDivisor sizes[kChainRank - 1];  // the innermost first, in quads
    int strides[kChainArrays][kChainRank];
};

struct StridedQuads {
    const ChainParameters& p;
    int index[kChainRank], count;

    template <class Element>
    CONVDROP_METHOD Element* first(int array) const {
        int offset = 0;
        UNROLLED_FOR (int axis = 0; axis < kChainRank; ++axis) offset += index[axis] * p.strides[array][axis];
        return (Element*)p.arrays[array] + offset;
    }

    CONVDROP_METHOD Quad load(int array) const {
        const int step = p.strides[array][0];
        if (p.flags >> array & 1) return converted(load_quad(first<const Flag>(array), step, count));
        if (step) return load_quad(first<const T>(array), step, count);
        const T value = *first<const T>(array);
        return {{value, value, value, value}};
    }

    CONVDROP_METHOD void store(int array, const Quad& quad) const {
        const int step = p.strides[array][0];
        if (p.flags >> array & 1)
            store_quad(first<Flag>(array), step, count, {{quad.at[0] != 0, quad.at[1] != 0, quad.at[2] != 0, quad.at[3] != 0}});
        else store_quad(first<T>(array), step, count, quad);
    }
};

// Requires: counts and offsets are below 2^31; an array that overlaps a stored one has the same address and strides.
template <bool IsLight, bool IsSingle>
CONVDROP_INLINE void run_chain(unsigned number, const ChainParameters& p) {
    if (number >= p.threads) return;
    StridedQuads quads{p, {}, 0};
    UNROLLED_FOR (int axis = 0; axis < kChainRank - 1; ++axis) quads.index[axis] = p.sizes[axis].take(number);
    quads.index[0] *= 4;
    quads.index[kChainRank - 1] = number;
    quads.count = least(int(p.inner_size) - quads.index[0], 4);
    interpret<IsLight, IsSingle>(p.code, quads);
}

CONVDROP_KERNEL(light_operator, ChainParameters, kThreads) { run_chain<true, true>(small_thread_number(first_block), p); }
CONVDROP_KERNEL(light_chain, ChainParameters, kThreads) { run_chain<true, false>(small_thread_number(first_block), p); }
CONVDROP_KERNEL(chain, ChainParameters, kThreads, 1) { run_chain<false, false>(small_thread_number(first_block), p); }

}  // namespace convdrop

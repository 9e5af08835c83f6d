// Dropout and random draws. Each thread computes the Philox blocks of its own elements.
#pragma once
#include "distributions.h"
#include "common/strided.cu"

namespace convdrop {

constexpr int kRowQuads = 2;  // for each thread of dropout_rows

enum { kOut, kInput, kStream, kDropoutOperands };  // the stream index has strides like an operand: the row-major ones

struct DropoutParameters {
    T* out;
    const T* x;
    uint64_t seed, call, first, threshold;
    double scale;
    QuadAxis<kDropoutOperands> along_memory, along_stream;
    ThreadNest<kDropoutOperands> nest;

    CONVDROP_METHOD unsigned kept_in_block(uint64_t block) const {
        auto state = philox(seed, call, block);
        unsigned bits = 0;
        UNROLLED_FOR (int i = 0; i < 4; ++i) bits |= unsigned(uint32_t(state.word[i]) >= uint32_t(threshold)) << i;
        return bits;
    }

    // Bit i says whether element `offset + i` is kept, for i < count.
    CONVDROP_METHOD unsigned kept(int64_t offset, int count) const {
        uint64_t index = first + offset;
        unsigned skipped = index % 4, bits = kept_in_block(index / 4);
        if (skipped + count > 4) bits |= kept_in_block(index / 4 + 1) << 4;
        return bits >> skipped;
    }

    CONVDROP_METHOD Quad load(int64_t offset, int count) const { return load_quad(x + offset, along_memory.strides[kInput], count); }

    // Element i takes bit `i * spacing`.
    CONVDROP_METHOD void store(int64_t offset, int count, Quad quad, unsigned bits, int spacing) const {
        UNROLLED_FOR (int i = 0; i < 4; ++i) quad.at[i] = bits >> i * spacing & 1 ? quad.at[i] * T(scale) : T(0);
        store_quad(out + offset, along_memory.strides[kOut], count, quad);
    }
};

// Memory and the stream run along the same axis. A thread has a few quads, a block apart, and loads all before it draws.
// Requires: along_memory has stride 1 in the stream, or size 1; `out` is `x` itself, or lies apart from it.
CONVDROP_KERNEL(dropout_rows, DropoutParameters, kThreads) {
    int64_t offsets[kRowQuads][kDropoutOperands] = {};
    int counts[kRowQuads];
    Quad quads[kRowQuads];
    UNROLLED_FOR (int j = 0; j < kRowQuads; ++j) {
        int64_t number = ((first_block + blockIdx.x) * kRowQuads + j) * kThreads + threadIdx.x;
        counts[j] = p.along_memory.take(number, offsets[j]);
        if (number < p.nest.count) p.nest.locate(number, offsets[j]);
        else counts[j] = 0;
        quads[j] = p.load(offsets[j][kInput], counts[j]);
    }
    UNROLLED_FOR (int j = 0; j < kRowQuads; ++j)
        p.store(offsets[j][kOut], counts[j], quads[j], p.kept(offsets[j][kStream], counts[j]), 1);
}

// Memory and the stream run along different axes. A thread has 4 by 4 elements, so that it uses whole Philox blocks and whole quads.
// Requires: along_stream has stride 1 in the stream; `out` is `x` itself, or lies apart from it.
CONVDROP_KERNEL(dropout_squares, DropoutParameters, kThreads) {
    int64_t number = thread_number(first_block), offsets[kDropoutOperands] = {};
    int width = p.along_memory.take(number, offsets), height = p.along_stream.take(number, offsets);
    if (number >= p.nest.count) return;
    p.nest.locate(number, offsets);
    Quad quads[4];
    UNROLLED_FOR (int j = 0; j < 4; ++j)
        quads[j] = p.load(offsets[kInput] + j * p.along_stream.strides[kInput], j < height ? width : 0);
    unsigned bits = 0;
    ROLLED_FOR (int i = 0; i < width; ++i)
        bits |= (p.kept(offsets[kStream] + i * p.along_memory.strides[kStream], height) & 15) << 4 * i;
    UNROLLED_FOR (int j = 0; j < 4; ++j)
        p.store(offsets[kOut] + j * p.along_stream.strides[kOut], j < height ? width : 0, quads[j], bits >> j, 4);
}

struct DrawParameters {
    T* out;
    uint64_t seed, call;
    int64_t count, normal;
};

// A thread makes two neighbouring elements from one Philox block.
// Requires: `out` is dense, with `count` elements.
CONVDROP_KERNEL(draw, DrawParameters, kThreads) {
    int64_t block = thread_number(first_block);
    if (2 * block >= p.count) return;
    Pair pair = p.normal ? normal_pair(p.seed, p.call, block) : uniform_pair(p.seed, p.call, block, sizeof(T) == 4 ? 24 : 53);
    p.out[2 * block] = T(pair.even);
    if (2 * block + 1 < p.count) p.out[2 * block + 1] = T(pair.odd);
}

}  // namespace convdrop

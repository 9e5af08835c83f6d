// The operator table on any dtype, rank and size: what chain.cu does not take. All three files are compiled as one, so that
// nvcc meets the table's functions once.
#pragma once
#include "ops/chain.cu"
#include "ops/update.cu"

namespace convdrop {

enum OperandKind { kNumber, kElements, kFlags };

struct ElementwiseParameters {
    void* out;
    union {
        const T* elements;
        const Flag* flags;
        double real;
        int64_t integer;
    } operands[kMaxOperands];
    int64_t number, out_bytes, kinds[kMaxOperands];
    QuadAxis<1 + kMaxOperands> inner;
    ThreadNest<1 + kMaxOperands> nest;

    CONVDROP_METHOD Quad load(int i, int64_t offset, int count) const {
        if (kinds[i] == kElements) return load_quad(operands[i].elements + offset, inner.strides[1 + i], count);
        if (i == 0 && kinds[i] == kFlags) return converted(load_quad(operands[i].flags + offset, inner.strides[1 + i], count));
        T value = kIsFloat<T> ? T(operands[i].real) : T(operands[i].integer);
        return {{value, value, value, value}};
    }

    template <class Word>
    CONVDROP_METHOD void store(int64_t offset, int count, const uint64_t (&bits)[4]) const {
        store_quad((Word*)out + offset, inner.strides[0], count, {{Word(bits[0]), Word(bits[1]), Word(bits[2]), Word(bits[3])}});
    }
};

// Requires: T has the operator; only the first operand may be kFlags; out_bytes is the size of its result; an operand that
// overlaps `out` has the same address and strides.
CONVDROP_KERNEL(elementwise, ElementwiseParameters, kThreads, 2) {
    int64_t number = thread_number(first_block), offsets[1 + kMaxOperands] = {};
    int count = p.inner.take(number, offsets);
    if (number >= p.nest.count) return;
    p.nest.locate(number, offsets);
    Quad in[kMaxOperands];
    UNROLLED_FOR (int i = 0; i < kMaxOperands; ++i) in[i] = p.load(i, offsets[1 + i], count);
    uint64_t bits[4];
    UNROLLED_FOR (int j = 0; j < 4; ++j)
        bits[j] = apply(int(p.number), in[0].at[j], in[1].at[j], in[2].at[j], in[3].at[j], in[4].at[j], in[5].at[j], in[6].at[j]);
    if (p.out_bytes == 4) p.store<uint32_t>(offsets[0], count, bits);
    else if (p.out_bytes == 8) p.store<uint64_t>(offsets[0], count, bits);
    else p.store<uint8_t>(offsets[0], count, bits);
}

}  // namespace convdrop

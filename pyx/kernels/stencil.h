// 3x3 depthwise convolution of one plane with padding 1, read where it lies.
// It has so little arithmetic for each byte that packing a window would double its time.
#pragma once
#include "vector.h"

namespace convdrop {
namespace {

// Lanes By, By + 1, ... of two vectors end to end. A negative By counts from the second vector.
template <int By>
struct Shift {
    static constexpr unsigned source(int i, int lanes, int) { return i + By + (By < 0) * lanes; }
};

template <class T, int Stride, bool Transposed>
struct Stencil {
    using V = Vector<T>;
    static constexpr int kSize = sizeof(T), kCount = kLanes<T>, kRows = 4, kPhases = Transposed ? Stride : 1;
    static constexpr int kFirstRow = kPhases == 2 ? 0 : -1;
    static constexpr int kSourceRows = kPhases == 2 ? kRows / 2 + 1 : (kRows - 1) * Stride + 3;

    // What the three taps of a kernel row see from step `x` on. At an edge, a zero is shifted in.
    template <bool AtLeft, bool AtRight>
    CONVDROP_INLINE void load_taps(V (&seen)[3], const char* row, int64_t x) {
        if constexpr (Stride == 2 && !Transposed) {
            const char* at = row + 2 * x * kSize;
            seen[1] = load_alternate<V, 0>(at);
            seen[2] = load_alternate<V, 1>(at);
            seen[0] = AtLeft ? shuffle<Shift<-1>>(V{}, seen[2]) : load_alternate<V, 0>(at - kSize);
        } else {
            const char* at = row + x * kSize;
            const V middle = load<V>(at), right = AtRight ? shuffle<Shift<1>>(middle, V{}) : load<V>(at + kSize);
            const V left = Stride == 2 ? middle : AtLeft ? shuffle<Shift<-1>>(V{}, middle) : load<V>(at - kSize);
            seen[0] = Transposed ? right : left, seen[1] = middle, seen[2] = Transposed ? left : right;
        }
    }

    template <bool AtLeft, bool AtRight>
    CONVDROP_INLINE void tile(const V (&weights)[9], V bias, const char* const* source, char* const* out, int64_t x) {
        V sum[kRows][kPhases] = {};
        // Each output meets its taps in row-major order; a transposed kernel reads the rows upwards.
        CONVDROP_UNROLL for (int turn = 0; turn < kSourceRows; ++turn) {
            const int e = Transposed ? kSourceRows - 1 - turn : turn, row = e + kFirstRow;
            V seen[3];
            load_taps<AtLeft, AtRight>(seen, source[e], x);
            CONVDROP_UNROLL for (int w = 0; w < 3; ++w) {
                keep_in_register(seen[w]);
                CONVDROP_UNROLL for (int r = 0; r < kRows; ++r) {
                    const int h = Transposed ? r + 1 - row * Stride : row + 1 - r * Stride, phase = (w + 1) % kPhases;
                    if (h >= 0 && h < 3) sum[r][phase] = fma(seen[w], weights[3 * h + w], sum[r][phase]);
                }
            }
        }
        CONVDROP_UNROLL for (int r = 0; r < kRows; ++r) {
            char* to = out[r] + x * kPhases * kSize;
            if constexpr (kPhases == 1) {
                store(to, sum[r][0] + bias);
            } else {
                store(to, shuffle<Zip<0>>(sum[r][0] + bias, sum[r][1] + bias));
                store(to + sizeof(V), shuffle<Zip<1>>(sum[r][0] + bias, sum[r][1] + bias));
            }
        }
    }

    static void run(const Plane& given) {
        const Plane plane = given;
        V weights[9];
        CONVDROP_UNROLL for (int tap = 0; tap < 9; ++tap)
            weights[tap] = fetch<T, true>(plane.weight + tap / 3 * plane.weight_row + tap % 3 * plane.weight_column);
        const V bias = fetch<T, true>(plane.bias) + V{};
        const int64_t last = plane.steps - kCount;
        for (int64_t y = plane.first_row; y < plane.end_row; y += kRows) {
            const char* source[kSourceRows];
            char* out[kRows];
            CONVDROP_UNROLL for (int e = 0; e < kSourceRows; ++e) {
                const int64_t row = (Transposed ? y / Stride : y * Stride) + kFirstRow + e;
                source[e] = uint64_t(row) < uint64_t(plane.source_rows) ? plane.source + row * plane.source_row : plane.zeros;
            }
            CONVDROP_UNROLL for (int r = 0; r < kRows; ++r) out[r] = y + r < plane.end_row ? plane.out + (y + r) * plane.out_row : plane.spare;
            if (last == 0) {
                tile<true, true>(weights, bias, source, out, 0);
                continue;
            }
            tile<true, false>(weights, bias, source, out, 0);
            for (int64_t x = kCount; x < last; x += kCount) tile<false, false>(weights, bias, source, out, x);
            tile<false, true>(weights, bias, source, out, last);
        }
    }
};

template <class T>
void stencil(const Plane* plane) {
    if constexpr (kLanes<T> > 1) {
        if (plane->transposed) plane->stride == 1 ? Stencil<T, 1, true>::run(*plane) : Stencil<T, 2, true>::run(*plane);
        else plane->stride == 1 ? Stencil<T, 1, false>::run(*plane) : Stencil<T, 2, false>::run(*plane);
    }
}

}  // namespace
}  // namespace convdrop

// The convolution of depthwise_3x3.h on planes with a padding of 1, whose whole rows fit in one or two masked vectors.
// Each row is loaded once, and stays in registers while it is needed.
//
// Preconditions: see Plane. There are mask registers, and rows are dense.
#pragma once
#include "conv/depthwise_3x3.h"

namespace convdrop {
namespace {

template <class T, int Stride, bool Transposed, int Vectors>
struct NarrowDepthwise3x3 {
    using V = Vector<T>;
    static constexpr int kCount = kLanes<T>, kPhases = Transposed ? Stride : 1, kAdvance = Transposed ? 1 : Stride;

    struct Row {
        V left[Vectors], middle[Vectors], right[Vectors];
    };

    const Plane plane;
    V weights[3][3], bias;
    LaneMask source_mask[kAdvance * Vectors], out_mask[kPhases * Vectors];

    template <int Count>
    CONVDROP_INLINE void set_masks(LaneMask (&masks)[Count], int64_t width) {
        UNROLLED_FOR (int v = 0; v < Count; ++v) masks[v] = ~uint64_t(0) >> (64 - width) >> v * kCount;
    }

    ALWAYS_INLINE Row load_row(int64_t y) const {
        const char* at = uint64_t(y) < uint64_t(plane.source_rows) ? plane.source + y * plane.source_row : plane.zeros;
        V loaded[kAdvance * Vectors];
        UNROLLED_FOR (int v = 0; v < kAdvance * Vectors; ++v) {
            prefetch_line(at, 2048 + v * sizeof(V));
            loaded[v] = load_masked<V>(at + v * sizeof(V), source_mask[v]);
        }
        Row row;
        UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
            if constexpr (kAdvance == 2) {
                row.middle[v] = shuffle<Alternate<kCount, 0, 0>>(loaded[2 * v], loaded[2 * v + 1]);
                row.right[v] = shuffle<Alternate<kCount, 1, 1>>(loaded[2 * v], loaded[2 * v + 1]);
                row.left[v] = shuffle<Shift<-1>>(v ? row.right[0] : V{}, row.right[v]);
            } else {
                row.middle[v] = loaded[v];
                row.left[v] = shuffle<Shift<-1>>(v ? loaded[0] : V{}, loaded[v]);
                row.right[v] = shuffle<Shift<1>>(loaded[v], v + 1 < Vectors ? loaded[Vectors - 1] : V{});
            }
        }
        return row;
    }

    // Adds one row of the kernel to vector `v` of each phase.
    ALWAYS_INLINE void add(V (&sum)[kPhases], const Row& row, int h, int v) const {
        const V seen[3] = {Transposed ? row.right[v] : row.left[v], row.middle[v],
                           kPhases == 2 ? row.middle[v]
                           : Transposed ? row.left[v]
                                        : row.right[v]};
        UNROLLED_FOR (int w = 0; w < 3; ++w) sum[(w + 1) % kPhases] = fma(seen[w], weights[h][w], sum[(w + 1) % kPhases]);
    }

    // Makes output row `y` from the source row that each row of the kernel meets, if any.
    ALWAYS_INLINE void write(int64_t y, const Row* first, const Row* second, const Row* third) const {
        char* to = plane.out + y * plane.out_row;
        UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
            V sum[kPhases] = {};
            if (first) add(sum, *first, 0, v);
            if (second) add(sum, *second, 1, v);
            if (third) add(sum, *third, 2, v);
            UNROLLED_FOR (int phase = 0; phase < kPhases; ++phase) sum[phase] = with_bias(sum[phase], bias);
            UNROLLED_FOR (int half = 0; half < kPhases; ++half) {
                const V value = kPhases == 1 ? sum[0]
                                : half       ? shuffle<Zip<1>>(sum[0], sum[kPhases - 1])
                                             : shuffle<Zip<0>>(sum[0], sum[kPhases - 1]);
                prefetch_line(to, 2048 + (kPhases * v + half) * sizeof(V));
                store_masked(to + (kPhases * v + half) * sizeof(V), out_mask[kPhases * v + half], value);
            }
        }
    }

    static void run(const Plane& plane) {
        NarrowDepthwise3x3 self{plane};
        set_masks(self.source_mask, plane.source_width);
        set_masks(self.out_mask, plane.steps * kPhases);
        UNROLLED_FOR (int h = 0; h < 3; ++h)
            UNROLLED_FOR (int w = 0; w < 3; ++w)
                self.weights[h][w] = fetch<T, true>(plane.weight + h * plane.weight_row + w * plane.weight_column);
        self.bias = fetch<T, true>(plane.bias);
        int64_t y = plane.first_row;
        const int64_t end = plane.end_row, top = plane.top;
        if constexpr (kPhases == 2) {
            for (Row above = self.load_row(y / 2), below; y < end; y += 2, above = below) {
                below = self.load_row(y / 2 + 1);
                self.write(y, nullptr, &above, nullptr);
                if (y + 1 < end) self.write(y + 1, &below, nullptr, &above);
            }
        } else {
            Row above = self.load_row(y * Stride - top), centre = Stride == 1 ? self.load_row(y + 1 - top) : above;
            for (; y < end; ++y) {
                if (Stride == 2) centre = self.load_row(2 * y + 1 - top);
                const Row below = self.load_row(y * Stride + 2 - top);
                self.write(y, Transposed ? &below : &above, &centre, Transposed ? &above : &below);
                above = Stride == 1 ? centre : below, centre = below;
            }
        }
    }
};

template <class T, int Vectors>
void depthwise_3x3_narrow(const Plane& plane) {
    if (plane.stride == 1)
        (plane.transposed ? NarrowDepthwise3x3<T, 1, true, Vectors>::run : NarrowDepthwise3x3<T, 1, false, Vectors>::run)(plane);
    else (plane.transposed ? NarrowDepthwise3x3<T, 2, true, Vectors>::run : NarrowDepthwise3x3<T, 2, false, Vectors>::run)(plane);
}

template <class T>
void depthwise_3x3_narrow(const Plane* plane) {
    if constexpr (kMaskRegisters > 0) (plane->steps <= kLanes<T> ? depthwise_3x3_narrow<T, 1> : depthwise_3x3_narrow<T, 2>)(*plane);
}

}  // namespace
}  // namespace convdrop

// The weight gradient of the 3x3 depthwise convolution of stencil.h, on planes. The lanes span channels.
#pragma once
#include "copy.h"
#include "product.h"

namespace convdrop {
namespace {

// Planes are turned channels-last a strip of rows at a time, into rings that stay in the first cache.
template <class T, int Stride>
struct PlanarSums {
    using V = Vector<T>;
    using Turn = Copier<T, kVectorBytes>;
    V sum[3][3];
    const char *source[3], *gradient;

    // Where row `y` lies. No earlier row than the last but two is asked for again.
    CONVDROP_INLINE const char* row_of(Ring& ring, int64_t y) {
        auto place = [&](int64_t row) ALWAYS_INLINE { return ring.room + (row & (ring.rows - 1)) * ring.width * sizeof(V); };
        if (y >= ring.end) {
            const int64_t first = y & -ring.strip, size = sizeof(T);
            ring.end = smaller(first + ring.strip, ring.height);
            const int64_t last = (ring.end - first) * ring.width - Turn::kColumns;
            turn(place(first), ring.planes + first * ring.width * size, ring.plane_stride, last);
        }
        return place(y);
    }

    static __attribute__((noinline)) void turn(char* to, const char* from, int64_t plane_stride, int64_t last) {
        if (last < 0) {
            const Loop loops[3] = {{kLanes<T>, {sizeof(T), plane_stride}}, {last + Turn::kColumns, {sizeof(V), sizeof(T)}}, {1, {}}};
            return copy<T, true>(to, from, nullptr, loops);
        }
        for (int64_t next = 0; next < last + Turn::kColumns; next += Turn::kColumns) {
            const int64_t at = smaller(next, last);
            Turn::transpose_block(to + at * sizeof(V), sizeof(V), from + at * sizeof(T), plane_stride);
        }
    }

    template <int Pixels>
    ALWAYS_INLINE void add(int64_t x, bool at_left = false, bool at_right = false) {
        UNROLLED_FOR (int p = 0; p < Pixels; ++p) {
            const V factor = load<V>(gradient + (x + p) * sizeof(V));
            UNROLLED_FOR (int h = 0; h < 3; ++h)
                UNROLLED_FOR (int w = 0; w < 3; ++w) {
                    const bool padding = (w == 0 && at_left) || (w == 2 && at_right);
                    sum[h][w] =
                        fma(padding ? V{} : load<V>(source[h] + ((x + p) * Stride + w) * int64_t(sizeof(V))), factor, sum[h][w]);
                }
        }
    }

    static void run(Planes& job, int64_t first, int64_t end) {
        PlanarSums self;
        const int64_t width = job.gradient.width, left = job.left;
        const bool pads_right = (width - 1) * Stride + 2 - left >= job.source.width;
        UNROLLED_FOR (int tap = 0; tap < 9; ++tap) self.sum[tap / 3][tap % 3] = load<V>(job.sums + tap * sizeof(V));
        for (int64_t y = first / width, x = first % width; y * width < end; ++y, x = 0) {
            UNROLLED_FOR (int h = 0; h < 3; ++h) {
                const int64_t row = y * Stride + h - job.top;
                self.source[h] = (uint64_t(row) < uint64_t(job.source.height) ? row_of(job.source, row) : job.zeros) - left * sizeof(V);
            }
            self.gradient = row_of(job.gradient, y);
            const int64_t stop = smaller(width, end - y * width), inside = smaller(stop, width - pads_right);
            if (x < left) self.add<1>(x++, true, pads_right && width == 1);
            for (; x + 4 <= inside; x += 4) {
                if (job.ahead) look_ahead(*job.ahead, 4);
                self.add<4>(x);
            }
            for (; x < inside; ++x) self.add<1>(x);
            if (x < stop) self.add<1>(x, false, true);
        }
        UNROLLED_FOR (int tap = 0; tap < 9; ++tap) store(job.sums + tap * sizeof(V), self.sum[tap / 3][tap % 3] + V{});
    }
};

template <class T>
void planar_weight_grad(Planes* job, int64_t first, int64_t end) {
    if constexpr (kLanes<T> > 1) (job->stride == 1 ? PlanarSums<T, 1>::run : PlanarSums<T, 2>::run)(*job, first, end);
}

}  // namespace
}  // namespace convdrop

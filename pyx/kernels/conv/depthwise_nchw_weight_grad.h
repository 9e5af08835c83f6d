// The weight gradients of depthwise_nhwc_weight_grad.h, on planes. A strip of rows at a time is transposed to channels-last, into
// rings that stay in L1.
//
// Preconditions: see Planes. There is a whole vector of dense planes, and a ring holds all the rows that the kernel meets at once.
// A 3x3 depthwise kernel with at most one zero before each row has at most one after it, as NineSums needs.
#pragma once
#include "ops/copy.h"
#include "conv/depthwise_nhwc_weight_grad.h"

namespace convdrop {
namespace {

template <class T>
__attribute__((noinline)) void transpose_strip(char* to, const char* from, int64_t plane_stride, int64_t count) {
    using Transposer = Copier<T, kVectorBytes>;
    if (count < Transposer::kColumns) {
        const Loop loops[3] = {{kLanes<T>, {sizeof(T), plane_stride}}, {count, {kVectorBytes, sizeof(T)}}, {1, {}}};
        return copy<T, true>(to, from, nullptr, loops);
    }
    for (int64_t next = 0; next < count; next += Transposer::kColumns) {
        const int64_t at = smaller(next, count - Transposer::kColumns);
        Transposer::transpose_block(to + at * kVectorBytes, kVectorBytes, from + at * sizeof(T), plane_stride);
    }
}

// Where row `y` lies. The rows that a kernel meets are asked for from the top down.
template <class T>
CONVDROP_INLINE const char* row_of(Ring& ring, int64_t y) {
    auto place = [&](int64_t row) ALWAYS_INLINE { return ring.scratch + (row & (ring.rows - 1)) * ring.width * kVectorBytes; };
    if (y >= ring.end) {
        const int64_t first = y & -ring.strip;
        ring.end = smaller(first + ring.strip, ring.height);
        transpose_strip<T>(place(first), ring.planes + first * ring.width * sizeof(T), ring.plane_stride,
                           (ring.end - first) * ring.width);
    }
    return place(y);
}

template <class T>
void sum_transposed_rows(Planes& job, int64_t first, int64_t end) {
    NhwcRow& row = job.row;
    const int64_t width = job.gradient.width;
    for (int64_t y = first / width, x = first % width; y * width < end; ++y, x = 0) {
        row.top = y * job.stride - job.padding;
        choose_kernel_rows(&row, row.top, 1, job.source.height);
        for (int64_t h = row.first_row; h < row.end_row; ++h) row_of<T>(job.source, row.top + h);
        row.factors = row_of<T>(job.gradient, y);
        nhwc_weight_grad<T>(&row, x, smaller(width, end - y * width));
    }
}

// The nine sums of a 3x3 depthwise kernel, with padding of at most 1 along a row, can stay in registers throughout.
template <class T, int Stride>
struct NineSums {
    using V = Vector<T>;
    V sum[3][3];
    const char *source[3], *gradient;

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
        NineSums self;
        Prefetch* ahead = job.row.ahead;
        const int64_t width = job.gradient.width, left = -job.row.first_tap;
        const bool pads_right = (width - 1) * Stride + 2 - left >= job.source.width;
        UNROLLED_FOR (int tap = 0; tap < 9; ++tap) self.sum[tap / 3][tap % 3] = load<V>(job.row.out + tap * sizeof(V));
        for (int64_t y = first / width, x = first % width; y * width < end; ++y, x = 0) {
            UNROLLED_FOR (int h = 0; h < 3; ++h) {
                const int64_t row = y * job.stride + h - job.padding;
                self.source[h] = uint64_t(row) < uint64_t(job.source.height) ? row_of<T>(job.source, row) : job.zeros;
                self.source[h] -= left * sizeof(V);
            }
            self.gradient = row_of<T>(job.gradient, y);
            const int64_t stop = smaller(width, end - y * width), inside = smaller(stop, width - pads_right);
            if (x < left) self.add<1>(x++, true, pads_right && width == 1);
            for (; x + 4 <= inside; x += 4) {
                if (ahead) prefetch_some(*ahead, 4 * 9);
                self.add<4>(x);
            }
            for (; x < inside; ++x) self.add<1>(x);
            if (x < stop) self.add<1>(x, false, true);
        }
        UNROLLED_FOR (int tap = 0; tap < 9; ++tap) store(job.row.out + tap * sizeof(V), self.sum[tap / 3][tap % 3] + V{});
    }
};

template <class T>
void planar_weight_grad(Planes* job, int64_t first, int64_t end) {
    if constexpr (kLanes<T> > 1) {
        const NhwcRow& row = job->row;
        const bool nine = row.rows == 3 && row.taps * row.group == 3 && row.first_tap >= -1;
        (!nine ? sum_transposed_rows<T> : row.stride == 1 ? NineSums<T, 1>::run : NineSums<T, 2>::run)(*job, first, end);
    }
}

}  // namespace
}  // namespace convdrop

// The product of igemm.h, for a panel that lies as planes: one for each lane. It transposes them in registers as it goes.
// With so few points that they make one or two tiles, packing would cost as much as the arithmetic.
//
// Preconditions: those of igemm.h. The product is one vector wide and has no bias, and each plane is dense along a run.
#pragma once
#include "ops/copy.h"
#include "conv/igemm.h"

namespace convdrop {
namespace {

template <class T, int Points>
struct TransposingTile {
    using V = Vector<T>;
    using Transposer = Copier<T, kVectorBytes>;
    static constexpr int kColumns = Transposer::kColumns;

    V sum[Points];
    const char* window[Points];

    ALWAYS_INLINE void step(int64_t at, V factor) {
        keep_as_is(at);
        UNROLLED_FOR (int p = 0; p < Points; ++p) sum[p] = fma(fetch<T, true>(window[p] + at), factor, sum[p]);
    }

    // A block of steps, but for the first `skipped`.
    ALWAYS_INLINE void add_block(int64_t& at, int64_t window_step, const char* planes, int64_t plane_stride, int64_t skipped) {
        V factors[kColumns];
        Transposer::load_transposed(factors, planes, plane_stride);
        UNROLLED_FOR (int s = 0; s < kColumns; ++s)
            if (s >= skipped) step(at, factors[s]), at += window_step;
    }

    // The hardware prefetcher cannot follow so many planes. A block reads half a line of each, so it prefetches for half of them.
    CONVDROP_INLINE void prefetch_planes(const char* planes, int64_t plane_stride) {
        int64_t ahead = 256 + uintptr_t(planes) / 32 % 2 * kColumns * plane_stride;
        UNROLLED_FOR (int lane = 0; lane < kColumns; ++lane, ahead += plane_stride) keep_as_is(ahead), prefetch_line<2>(planes, ahead);
    }

    ALWAYS_INLINE void add_run(const Product& job, const Run& run, const char* planes) {
        const int64_t window_step = job.window_step, plane_stride = job.plane_stride;
        const char* end = planes + run.count * sizeof(T);
        int64_t at = run.window;
        if (run.count < kColumns) {
            for (; planes != end; planes += sizeof(T), at += window_step) {
                V factor;
                UNROLLED_FOR (int lane = 0; lane < kLanes<T>; ++lane) factor[lane] = load<T>(planes + lane * plane_stride);
                step(at, factor);
            }
            return;
        }
        const char* last = end - kColumns * sizeof(T);
        for (; planes <= last; planes += kColumns * sizeof(T)) {
            if (kVectorBytes == 64 && run.count >= 64) prefetch_planes(planes, plane_stride);
            add_block(at, window_step, planes, plane_stride, 0);
        }
        if (planes != end) add_block(at, window_step, last, plane_stride, (planes - last) / sizeof(T));
    }

    static void run(const Product& job, const Point* points, int64_t tiles) {
        for (int64_t repeat = 0; repeat < job.repeats; ++repeat)
            for (const Point* point = points; point != points + tiles * Points; point += Points) {
                TransposingTile tile;
                char* out = job.out + repeat * job.next_out;
                UNROLLED_FOR (int p = 0; p < Points; ++p) {
                    tile.sum[p] = job.resume ? load<V>(out + point[p].out) : V{};
                    tile.window[p] = job.window + (repeat * job.next_window + point[p].window);
                    keep_as_is(tile.window[p]);
                }
                for (const Run *run = job.runs, *end = run + job.run_count; run != end; ++run) {
                    if (job.ahead) prefetch_some(*job.ahead, run->count);
                    tile.add_run(job, *run, job.panel + repeat * job.next_panel + run->panel);
                }
                UNROLLED_FOR (int p = 0; p < Points; ++p) store(out + point[p].out, with_bias(tile.sum[p], V{}));
            }
    }
};

template <class T, int... Index>
void multiply_transposing(const Product& job, std::integer_sequence<int, Index...>) {
    static constexpr TileLoop kByPoints[] = {nullptr, TransposingTile<T, Index + 1>::run...};
    in_even_tiles(job.points, job.point_count, job.height, 1,
                  [&](int64_t size, const Point* points, int64_t tiles) { kByPoints[size](job, points, tiles); });
}

}  // namespace
}  // namespace convdrop

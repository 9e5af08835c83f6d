// The register-tiled micro-kernel behind all three convolution primitives.
#pragma once
#include "vector.h"

namespace convdrop {
namespace {

// A tile holds its accumulators, its shorter side, and one vector of its longer side.
constexpr int tile_points(int width) {
    int points = kMaxTilePoints;
    while (points * width + (points < width ? points : width) + 1 > kRegisters) --points;
    return points;
}

// Fixed pointers and one shared offset are the cheapest addresses. Left alone, the compiler regroups the sums.
template <class Integer>
CONVDROP_INLINE void keep_as_is(Integer& value) {
    asm("" : "+r"(value));
}

template <class T, int Kind, int Points, int Width>
struct Tile {
    using V = Vector<T>;
    static constexpr int kColumnBytes = Kind == kPointLanes ? sizeof(T) : sizeof(V);

    V sum[Points][Width];

    CONVDROP_INLINE V from_window(const char* at) { return fetch<T, Kind == kChannelLanes>(at); }
    CONVDROP_INLINE V from_panel(const char* row, int j) { return fetch<T, Kind == kPointLanes>(row + j * kColumnBytes); }

    __attribute__((always_inline)) void step(const char* const (&window)[Points], int64_t at, const char* row) {
        if constexpr (Width <= Points) {
            V held[Width];
            CONVDROP_UNROLL for (int j = 0; j < Width; ++j) held[j] = from_panel(row, j);
            CONVDROP_UNROLL for (int p = 0; p < Points; ++p) {
                V value = from_window(window[p] + at);
                CONVDROP_UNROLL for (int j = 0; j < Width; ++j) sum[p][j] = fma(value, held[j], sum[p][j]);
            }
        } else {
            V held[Points];
            CONVDROP_UNROLL for (int p = 0; p < Points; ++p) held[p] = from_window(window[p] + at);
            CONVDROP_UNROLL for (int j = 0; j < Width; ++j) {
                V value = from_panel(row, j);
                CONVDROP_UNROLL for (int p = 0; p < Points; ++p) sum[p][j] = fma(held[p], value, sum[p][j]);
            }
        }
    }

    __attribute__((always_inline)) void compute(const Product& job, const Point* points, int64_t repeat) {
        const char* panel = job.panel + repeat * job.next_panel;
        char* out = job.out + repeat * job.next_out;
        const int64_t out_step = job.out_step, window_step = job.window_step, panel_step = job.panel_step;

        // Resume the accumulator: adding partial sums would tie the bits to the cache size.
        if (job.resume) {
            CONVDROP_UNROLL for (int p = 0; p < Points; ++p)
                CONVDROP_UNROLL for (int j = 0; j < Width; ++j) sum[p][j] = load<V>(out + points[p].out + j * out_step);
        } else {
            CONVDROP_UNROLL for (int p = 0; p < Points; ++p)
                CONVDROP_UNROLL for (int j = 0; j < Width; ++j) sum[p][j] = V{};
        }

        const char* window[Points];
        CONVDROP_UNROLL for (int p = 0; p < Points; ++p) {
            window[p] = job.window + (repeat * job.next_window + points[p].window);
            keep_as_is(window[p]);
        }
        for (const Run *run = job.runs, *end = run + job.run_count; run != end; ++run) {
            int64_t at = run->window;
            const char *row = panel + run->panel, *last = row + run->count * panel_step;
            do {
                keep_as_is(at);
                step(window, at, row);
                at += window_step;
                row += panel_step;
            } while (row != last);
        }

        // sum + (bias + 0) equals (sum + 0) + bias. Turning -0 into +0 in mid-chain changes no final result.
        const bool biased = job.biased;
        CONVDROP_UNROLL for (int j = 0; j < Width; ++j) {
            V bias = biased ? from_panel(panel, j) + V{} : V{};
            CONVDROP_UNROLL for (int p = 0; p < Points; ++p) sum[p][j] += bias;
        }
        CONVDROP_UNROLL for (int p = 0; p < Points; ++p) {
            char* to = out + points[p].out;
            CONVDROP_UNROLL for (int j = 0; j < Width; ++j) store(to + j * out_step, sum[p][j]);
        }
    }

    static void run(const Product& job, const Point* points, int64_t tiles) {
        for (; tiles > 0; --tiles, points += Points)
            for (int64_t repeat = 0; repeat < job.repeats; ++repeat) {
                Tile tile;
                tile.compute(job, points, repeat);
            }
    }
};

using TileLoop = void (*)(const Product&, const Point*, int64_t);

template <class T, int Index>
constexpr TileLoop tile_loop() {
    constexpr int points = Index % kMaxTilePoints + 1, width = Index / kMaxTilePoints % kMaxTileWidth + 1;
    if constexpr (points <= tile_points(width)) return Tile<T, Index / (kMaxTilePoints * kMaxTileWidth), points, width>::run;
    else return nullptr;
}

template <class T, int... Index>
void multiply(const Product& job, std::integer_sequence<int, Index...>) {
    static constexpr TileLoop kLoops[] = {tile_loop<T, Index>()...};
    const TileLoop* by_points = kLoops + (job.lanes * kMaxTileWidth + job.width - 1) * kMaxTilePoints;
    // Share the points out evenly: a last tile of one or two would wait on the FMA latency.
    int64_t most = tile_points(job.width), tiles = (job.point_count + most - 1) / most;
    int64_t points = job.point_count / tiles, larger = job.point_count % tiles;
    if (larger) by_points[points](job, job.points, larger);
    by_points[points - 1](job, job.points + larger * (points + 1), tiles - larger);
}

template <class T>
void multiply(const Product* job) {
    multiply<T>(*job, std::make_integer_sequence<int, 3 * kMaxTileWidth * kMaxTilePoints>{});
}

template <class T>
bool all_finite(const char* values, int64_t bytes) {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    // x - x is +0 for a finite x, and NaN otherwise.
    Bits seen = 0;
#pragma omp simd reduction(| : seen)
    for (int64_t i = 0; i < bytes / int64_t(sizeof(T)); ++i) {
        T value = load<T>(values + i * sizeof(T));
        value -= value;
        seen |= load<Bits>(&value);
    }
    return !seen;
}

}  // namespace
}  // namespace convdrop

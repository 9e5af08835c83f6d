// The register-tiled micro-kernel behind all three convolution primitives.
//
// Preconditions: see Product. There is at least one point, `height` is at most tile_points(width), and every vector that is
// loaded or stored lies in memory as a whole, unless it is masked. A masked product never resumes.
#pragma once
#include "conv/finish.h"
#include "conv/tiles.h"

namespace convdrop {
namespace {

// With Slide above 1, the points are rows of that many neighbours, which share most of what they load.
template <class T, int Kind, int Points, int Width, int Slide = 1>
struct Tile {
    using V = Vector<T>;
    static constexpr bool kMasked = Kind == kMaskedLanes, kBroadcastsPanel = kMasked || Kind == kPointLanes;
    static constexpr int kRows = kMasked ? 1 : Points / Slide;
    static constexpr int kColumnBytes = kBroadcastsPanel ? sizeof(T) : sizeof(V);

    V sum[Points][Width];
    LaneMask mask[Points];

    // A masked tile's points are consecutive vectors, so they share one pointer.
    ALWAYS_INLINE V from_window(const char* const (&window)[kRows], int p, int64_t at) const {
        if constexpr (kMasked) return load_masked<V>(window[0] + at + p * sizeof(V), mask[p]);
        else return fetch<T, Kind == kChannelLanes>(window[p] + at);
    }
    CONVDROP_INLINE V from_panel(const char* row, int j) { return fetch<T, kBroadcastsPanel>(row + j * kColumnBytes); }

    ALWAYS_INLINE void set_masks(const LaneMask* masks) {
        if constexpr (kMasked) {
            UNROLLED_FOR (int p = 0; p < Points; ++p) mask[p] = masks[p];
        }
    }

    ALWAYS_INLINE void step(const char* const (&window)[kRows], int64_t at, const char* row) {
        if constexpr (Width <= Points) {
            V held[Width];
            UNROLLED_FOR (int j = 0; j < Width; ++j) held[j] = from_panel(row, j);
            UNROLLED_FOR (int p = 0; p < Points; ++p) {
                V value = from_window(window, p, at);
                if constexpr (Width > 1) keep_in_register(value);
                UNROLLED_FOR (int j = 0; j < Width; ++j) sum[p][j] = fma(value, held[j], sum[p][j]);
            }
        } else {
            V held[Points];
            UNROLLED_FOR (int p = 0; p < Points; ++p) held[p] = from_window(window, p, at);
            UNROLLED_FOR (int j = 0; j < Width; ++j) {
                V value = from_panel(row, j);
                if constexpr (Points > 1) keep_in_register(value);
                UNROLLED_FOR (int p = 0; p < Points; ++p) sum[p][j] = fma(held[p], value, sum[p][j]);
            }
        }
    }

    // Several steps at once: element e of a row is step s of point e - s. Each chain still takes its steps in order.
    template <int Steps>
    ALWAYS_INLINE void slide(const char* const (&window)[kRows], int64_t at, const char* row, int64_t window_step, int64_t panel_step) {
        V held[Steps];
        UNROLLED_FOR (int s = 0; s < Steps; ++s) held[s] = from_panel(row + s * panel_step, 0);
        UNROLLED_FOR (int e = 0; e < Slide + Steps - 1; ++e, at += window_step) {
            keep_as_is(at);
            UNROLLED_FOR (int r = 0; r < kRows; ++r) {
                V value = from_window(window, r, at);
                keep_in_register(value);
                UNROLLED_FOR (int s = 0; s < Steps; ++s)
                    if (e >= s && e - s < Slide) sum[r * Slide + e - s][0] = fma(value, held[s], sum[r * Slide + e - s][0]);
            }
        }
    }

    ALWAYS_INLINE void compute(const Product& job, const Point* points, int64_t repeat) {
        const char* panel = job.panel + repeat * job.next_panel;
        char* out = job.out + repeat * job.next_out;
        const int64_t out_step = job.out_step, window_step = job.window_step, panel_step = job.panel_step;
        // A row slides in the direction of its steps, which is backwards for transposed taps.
        const bool backwards = Slide > 1 && window_step < 0;
        auto point = [=](int p) ALWAYS_INLINE { return backwards ? points[Points - 1 - p] : points[p]; };

        // Resume the accumulator: adding partial sums would tie the bits to the cache size.
        if (!kMasked && job.resume) {
            UNROLLED_FOR (int p = 0; p < Points; ++p)
                UNROLLED_FOR (int j = 0; j < Width; ++j) sum[p][j] = load<V>(out + point(p).out + j * out_step);
        } else {
            UNROLLED_FOR (int p = 0; p < Points; ++p)
                UNROLLED_FOR (int j = 0; j < Width; ++j) sum[p][j] = V{};
        }

        const LaneMask* masks = kMasked ? job.masks + (points - job.points) : nullptr;
        const char* window[kRows];
        UNROLLED_FOR (int r = 0; r < kRows; ++r) {
            window[r] = job.window + (repeat * job.next_window + point(r * Slide).window);
            keep_as_is(window[r]);
        }
        for (const Run *run = job.runs, *end = run + job.run_count; run != end; ++run) {
            if (__builtin_expect(job.ahead != nullptr, 0)) prefetch_some(*job.ahead, run->count);
            set_masks(masks + run->masks);
            int64_t at = run->window;
            const char* row = panel + run->panel;
            if constexpr (Slide == 1) {
                const char* last = row + run->count * panel_step;
                do {
                    keep_as_is(at);
                    step(window, at, row);
                    at += window_step;
                    row += panel_step;
                } while (row != last);
            } else {
                int64_t left = run->count;
                for (; left >= 4; left -= 4, at += 4 * window_step, row += 4 * panel_step)
                    slide<4>(window, at, row, window_step, panel_step);
                if (left == 3) slide<3>(window, at, row, window_step, panel_step);
                else if (left == 2) slide<2>(window, at, row, window_step, panel_step);
                else if (left == 1) slide<1>(window, at, row, window_step, panel_step);
            }
        }

        // In mid-chain the bias is zero. That turns -0 into +0, which changes no final result.
        const bool biased = job.biased;
        UNROLLED_FOR (int j = 0; j < Width; ++j) {
            const V bias = biased ? from_panel(panel, j) : V{};
            UNROLLED_FOR (int p = 0; p < Points; ++p) sum[p][j] = with_bias(sum[p][j], bias);
        }
        set_masks(masks);
        const int64_t first_out = points->out;
        UNROLLED_FOR (int p = 0; p < Points; ++p) {
            char* to = out + (kMasked ? first_out + p * int64_t(sizeof(V)) : point(p).out);
            UNROLLED_FOR (int j = 0; j < Width; ++j) {
                if constexpr (kMasked) store_masked(to + j * out_step, mask[p], sum[p][j]);
                else store(to + j * out_step, sum[p][j]);
            }
        }
    }

    // A sliding tile that reads its operands in place prefetches what is new to the tile after the next.
    CONVDROP_INLINE void prefetch_along(const Product& job, const Point* points, int64_t repeat) {
        const int64_t first = job.runs[0].window, last = job.runs[job.run_count - 1].window;
        const int64_t window = (first > last ? first : last) + 2 * Points * (points[1].window - points[0].window);
        const int64_t out = 2 * Points * (points[1].out - points[0].out);
        UNROLLED_FOR (int p = 0; p < Points; ++p) {
            prefetch_line(job.window, repeat * job.next_window + points[p].window + window);
            prefetch_line(job.out, repeat * job.next_out + points[p].out + out);
        }
    }

    static void run(const Product& job, const Point* points, int64_t tiles) {
        for (; tiles > 0; --tiles, points += Points)
            for (int64_t repeat = 0; repeat < job.repeats; ++repeat) {
                if constexpr (Slide > 1)
                    if (job.repeats > 1 && job.run_count) prefetch_along(job, points, repeat);
                Tile tile;
                tile.compute(job, points, repeat);
            }
    }
};

using TileLoop = void (*)(const Product&, const Point*, int64_t);

template <class T, int Index>
constexpr TileLoop tile_loop() {
    constexpr int points = Index % kMaxTilePoints + 1, width = Index / kMaxTilePoints % kMaxTileWidth + 1;
    constexpr int kind = Index / (kMaxTilePoints * kMaxTileWidth);
    // With one lane, all kinds of lanes are the same code.
    if constexpr (points <= tile_points(width) && (kind != kMaskedLanes || points <= kMaskRegisters))
        return Tile < T, kLanes<T> == 1 ? int(kChannelLanes) : kind, points, width > ::run;
    else return nullptr;
}

CONVDROP_INLINE const Point* end_of_stretch(const Point* point, const Point* end) {
    while (++point != end && point->window - point[-1].window == kVectorBytes && point->out - point[-1].out == kVectorBytes) {
    }
    return point;
}

template <class T, int... Index>
void multiply_apart(const Product& job, std::integer_sequence<int, Index...>) {
    static constexpr TileLoop kLoops[] = {tile_loop<T, Index>()...};
    const TileLoop* by_points = kLoops + (job.lanes * kMaxTileWidth + job.width - 1) * kMaxTilePoints;
    for (const Point *first = job.points, *end = first + job.point_count, *next; first != end; first = next) {
        next = job.lanes == kMaskedLanes ? end_of_stretch(first, end) : end;
        in_even_tiles(first, next - first, job.height, 1,
                      [&](int64_t size, const Point* points, int64_t tiles) { by_points[size - 1](job, points, tiles); });
    }
}

template <class T, int Index>
constexpr TileLoop sliding_loop() {
    constexpr int slide = Index % kMaxTilePoints + 1, rows = Index / kMaxTilePoints + 1;
    if constexpr (slide > 1 && rows * slide <= kMaxTilePoints) return Tile<T, kGroupLanes, rows * slide, 1, slide>::run;
    else return nullptr;
}

// A tile is part of one long row, or several short rows.
template <class T, int... Index>
void multiply_sliding(const Product& job, std::integer_sequence<int, Index...>) {
    static constexpr TileLoop kLoops[] = {sliding_loop<T, Index>()...};
    const int64_t row = job.sliding_row, rows = job.point_count / row;
    if (row <= kMaxTilePoints) {
        in_even_tiles(job.points, rows, kMaxTilePoints / row, row, [&](int64_t size, const Point* points, int64_t tiles) {
            kLoops[(size - 1) * kMaxTilePoints + row - 1](job, points, tiles);
        });
        return;
    }
    for (int64_t r = 0; r < rows; ++r)
        in_even_tiles(job.points + r * row, row, kMaxTilePoints, 1,
                      [&](int64_t size, const Point* points, int64_t tiles) { kLoops[size - 1](job, points, tiles); });
}

template <class T>
void multiply_in_tiles(const Product& job) {
    if constexpr (kLanes<T> > 1)
        if (job.sliding_row > 1)
            return multiply_sliding<T>(job, std::make_integer_sequence<int, kMaxTilePoints * kMaxTilePoints / 2>{});
    multiply_apart<T>(job, std::make_integer_sequence<int, 4 * kMaxTileWidth * kMaxTilePoints>{});
}

}  // namespace
}  // namespace convdrop

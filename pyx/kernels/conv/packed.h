// The micro-kernel of frozen layers with channels last. Its weights were packed long ago and are in no near cache, so each
// step prefetches a little of what comes next. A tile leaves its sums in L1, where one loop finishes tiles of every shape.
//
// Preconditions: see PackedProduct. Output channels are dense, and need not fill their last vector.
#pragma once
#include "conv/finish.h"
#include "conv/igemm_kernels.h"
#include "conv/tiles.h"

namespace convdrop {
namespace {

template <class T>
using TileSums = Vector<T>[kMaxTilePoints][kMaxPackedWidth];

template <class T, int Points, int Width>
struct PackedTile {
    using V = Vector<T>;
    // A narrow tile has few FMAs to hide the loop's own instructions behind.
    static constexpr int kUnroll = Points < 5 || Width > 2 ? 1 : 4 / Width;

    V sum[Points][Width];
    const char* window[Points];

    ALWAYS_INLINE void step(int64_t at, const char* row) {
        V held[Width];
        UNROLLED_FOR (int j = 0; j < Width; ++j) held[j] = load<V>(row + j * sizeof(V));
        UNROLLED_FOR (int p = 0; p < Points; ++p) {
            V value = fetch<T, true>(window[p] + at);
            if constexpr (Width > 1) keep_in_register(value);
            UNROLLED_FOR (int j = 0; j < Width; ++j) sum[p][j] = fma(value, held[j], sum[p][j]);
        }
    }

    // An FMA that broadcasts from memory stays one micro-operation only if its address has no index.
    ALWAYS_INLINE void advance(int64_t bytes) {
        UNROLLED_FOR (int p = 0; p < Points; ++p) window[p] += bytes, keep_as_is(window[p]);
    }

    static void run(const PackedProduct& job, const Point* points, const char* panel, TileSums<T>& sums, Stream& stream) {
        PackedTile tile;
        const bool resume = job.resume;
        UNROLLED_FOR (int p = 0; p < Points; ++p) {
            tile.window[p] = job.window + points[p].window;
            keep_as_is(tile.window[p]);
            UNROLLED_FOR (int j = 0; j < Width; ++j) tile.sum[p][j] = V{};
        }
        if (resume) {
            UNROLLED_FOR (int p = 0; p < Points; ++p)
                UNROLLED_FOR (int j = 0; j < Width; ++j) tile.sum[p][j] = sums[p][j];
        }
        const int64_t panel_step = job.panel_step, rate = stream.rate * kUnroll;
        const char* ahead = stream.at;
        int64_t moved = 0;
        for (const Run *run = job.runs, *end = run + job.run_count; run != end; ++run) {
            const char* row = panel + run->panel;
            int64_t at = run->window, count = run->count;
            if constexpr (Width == 1 && kUnroll > 1) {
                tile.advance(at - moved);
                moved = at + count / kUnroll * kUnroll * sizeof(T), at = 0;
            }
            if constexpr (kUnroll > 1)
                for (; count >= kUnroll; count -= kUnroll, ahead += rate) {
                    prefetch_line<2>(ahead, 0);
                    UNROLLED_FOR (int s = 0; s < kUnroll; ++s, row += panel_step) keep_as_is(row), tile.step(at + s * sizeof(T), row);
                    if constexpr (Width == 1) tile.advance(kUnroll * sizeof(T));
                    else at += kUnroll * sizeof(T), keep_as_is(at);
                }
            for (const int64_t last = at + count * sizeof(T); at != last; at += sizeof(T), row += panel_step) {
                keep_as_is(at);
                if constexpr (kUnroll == 1) prefetch_line<2>(ahead, 0), ahead += rate;
                tile.step(at, row);
            }
        }
        stream.at = ahead;
        UNROLLED_FOR (int p = 0; p < Points; ++p)
            UNROLLED_FOR (int j = 0; j < Width; ++j) sums[p][j] = tile.sum[p][j];
    }
};

// Some pixels' sums for a range of channels, and where they go. Offsets along the channels count bytes.
struct Unfinished {
    const char *sums, *bias;
    char* out;
    const Point* points;
    int64_t count, sums_pitch, bias_varies;
    int64_t first_channel, channel_bytes;
    int64_t next_out;  // from each of these outputs to one that is worth prefetching
};

template <class T, bool Normalizes, bool AddsResidual, int Kind>
struct Finisher {
    template <bool Whole>
    CONVDROP_INLINE void column(const Epilogue& epilogue, const Unfinished& tile, int64_t at, Stages<T>& stages, Part<T, Whole> part) {
        const Vector<T> bias = load<Vector<T>>(tile.bias + (at & tile.bias_varies));
        const int64_t residual = epilogue.residual, next_out = tile.next_out, pitch = tile.sums_pitch;
        if constexpr (Normalizes) stages.load_affine(epilogue, tile.first_channel + at, part);
        const char* sums = tile.sums + at;
        char* out = tile.out + at;
        const Point *point = tile.points, *end = point + tile.count;
        do {
            char* to = out + point->out;
            Vector<T> value = with_bias(part.read(sums), bias);
            if constexpr (Normalizes) value = stages.normalized(value);
            if constexpr (AddsResidual) value += part.read(to + residual), prefetch_line<2>(to + residual, next_out);
            prefetch_line<2>(to, next_out);
            part.write(to, stages.template activated<Kind>(value));
        } while (sums += pitch, ++point != end);
    }

    static void run(const Epilogue& epilogue, const Unfinished& tile) {
        constexpr int64_t kBytes = sizeof(Vector<T>);
        const int64_t bytes = tile.channel_bytes;
        Stages<T> stages;
        stages.load_limits(epilogue);
        int64_t at = 0;
        for (; at + kBytes <= bytes; at += kBytes) column(epilogue, tile, at, stages, Part<T, true>{});
        if constexpr (kLanes<T> > 1)
            if (at < bytes) column(epilogue, tile, at, stages, Part<T, false>{bytes - at});
    }
};

using FinishLoop = void (*)(const Epilogue&, const Unfinished&);
constexpr double kZeroBias[kWidestVector / sizeof(double)] = {};

template <class T, int... Index>
FinishLoop finish_loop(const Epilogue& epilogue, std::integer_sequence<int, Index...>) {
    static constexpr FinishLoop kLoops[] = {Finisher<T, Index % 2, Index / 2 % 2, Index / 4>::run...};
    return kLoops[epilogue.normalizes + 2 * epilogue.adds_residual + 4 * epilogue.activation];
}

template <class T>
FinishLoop finish_loop(const Epilogue& epilogue) {
    return finish_loop<T>(epilogue, std::make_integer_sequence<int, 4 * kActivations>{});
}

// A biased sum is never -0, so adding a zero bias to it changes nothing.
template <class T>
void finish_in_place(const Epilogue& epilogue, char* out, int64_t pixels, int64_t pitch, int64_t first_channel, int64_t channels) {
    constexpr int kPixels = 8;
    Point points[kPixels];
    for (int p = 0; p < kPixels; ++p) points[p].out = p * pitch;
    Unfinished part = {out, reinterpret_cast<const char*>(kZeroBias), out, points, 0, pitch, 0};
    part.first_channel = first_channel * sizeof(T), part.channel_bytes = channels * sizeof(T), part.next_out = kPixels * pitch;
    for (const FinishLoop finish = finish_loop<T>(epilogue); pixels > 0; pixels -= kPixels) {
        part.count = smaller(pixels, kPixels);
        finish(epilogue, part);
        part.sums = part.out += kPixels * pitch;
    }
}

template <class T>
void load_sums(TileSums<T>& sums, const Unfinished& tile) {
    constexpr int64_t kBytes = sizeof(Vector<T>);
    const int64_t whole = tile.channel_bytes / kBytes, rest = tile.channel_bytes % kBytes;
    for (int64_t p = 0; p < tile.count; ++p) {
        const char* from = tile.out + tile.points[p].out;
        UNROLLED_FOR (int j = 0; j < kMaxPackedWidth; ++j)
            if (j < whole) sums[p][j] = load<Vector<T>>(from + j * kBytes);
        if (rest) sums[p][whole] = Part<T, false>{rest}.read(from + whole * kBytes);
    }
}

template <class T>
using PackedLoop = void (*)(const PackedProduct&, const Point*, const char*, TileSums<T>&, Stream&);

template <class T, int Index>
constexpr PackedLoop<T> packed_loop() {
    constexpr int points = Index % kMaxTilePoints + 1, width = Index / kMaxTilePoints + 1;
    if constexpr (points <= tile_points(width) && (width == 1 || points <= kMaxWidePackedPoints))
        return PackedTile<T, points, width>::run;
    else return nullptr;
}

// Each tile of points visits all the panels, so that its window stays in L1 and whole pixels are written at a time.
template <class T, int... Index>
void multiply_packed_tiles(const PackedProduct& job, std::integer_sequence<int, Index...>) {
    static constexpr PackedLoop<T> kLoops[] = {packed_loop<T, Index>()...};
    static constexpr Epilogue kPlain = {};
    constexpr int64_t kBytes = sizeof(Vector<T>);
    const Epilogue& epilogue = job.epilogue ? *job.epilogue : kPlain;
    const FinishLoop finish = finish_loop<T>(epilogue);
    const int64_t channel_bytes = job.channels * sizeof(T);
    Stream& stream = *job.stream;
    TileSums<T> sums;
    Unfinished tile = {reinterpret_cast<const char*>(sums), reinterpret_cast<const char*>(kZeroBias)};
    tile.sums_pitch = sizeof sums[0], tile.bias_varies = job.epilogue ? -1 : 0;
    in_even_tiles(job.points, job.point_count, job.height, 1, [&](int64_t size, const Point* points, int64_t tiles) {
        for (tile.count = size; tiles > 0; --tiles, points += size) {
            const bool is_last = points + size == job.points + job.point_count;
            tile.points = points, tile.next_out = is_last ? 0 : points[size].out - points->out;
            const char* panel = job.panel;
            for (int64_t at = 0; at < channel_bytes; at += job.panel_step, panel += job.next_panel) {
                tile.out = job.out + at, tile.first_channel = job.first_channel * sizeof(T) + at;
                tile.channel_bytes = smaller(job.panel_step, channel_bytes - at);
                if (job.epilogue) tile.bias = panel;
                if (job.resume) load_sums<T>(sums, tile);
                // A line that is in L1 is the cheapest to prefetch.
                if (stream.rate == 0 || stream.at >= stream.end) stream.rate = 0, stream.at = tile.sums;
                kLoops[(tile.channel_bytes - 1) / kBytes * kMaxTilePoints + size - 1](job, points, panel, sums, stream);
                finish(epilogue, tile);
            }
        }
    });
}

}  // namespace
}  // namespace convdrop

// The micro-kernel of frozen layers with channels last. Its weights were packed long ago and are in no near cache, so each
// step prefetches a little of what comes next. The commonest tiles are finished in registers. The others leave their sums in L1,
// where one loop of finish_pixels.h takes tiles of every shape.
//
// Preconditions: see PackedProduct. Output channels are dense, and need not fill their last vector.
#pragma once
#include "conv/finish_pixels.h"
#include "conv/igemm_kernels.h"
#include "conv/tiles.h"

namespace convdrop {
namespace {

template <class T>
using TileSums = Vector<T>[kMaxTilePoints][kMaxPackedWidth];

// A stream that has ended stays on its own address, since a line that is in L1 is the cheapest to prefetch.
CONVDROP_INLINE void next_range(PrefetchStream& stream) {
    if (stream.later) --stream.later, stream.end += stream.stride, stream.at = stream.end - stream.size;
    else stream.rate = 0, stream.at = reinterpret_cast<const char*>(&stream), stream.end = stream.at + 1;
}

template <class T, int Points, int Width>
struct PackedTile {
    using V = Vector<T>;
    // A narrow tile has few FMAs to hide the loop's own instructions behind.
    static constexpr int kUnroll = Points < 5 || Width > 2 ? 1 : 4 / Width;

    V sum[Width][Points];
    const char* window[Points];

    ALWAYS_INLINE void step(int64_t at, const char* row) {
        V held[Width];
        UNROLLED_FOR (int j = 0; j < Width; ++j) held[j] = load<V>(row + j * sizeof(V));
        UNROLLED_FOR (int p = 0; p < Points; ++p) {
            V value = fetch<T, true>(window[p] + at);
            if constexpr (Width > 1) keep_in_register(value);
            UNROLLED_FOR (int j = 0; j < Width; ++j) sum[j][p] = fma(value, held[j], sum[j][p]);
        }
    }

    // An FMA that broadcasts from memory stays one micro-operation only if its address has no index.
    ALWAYS_INLINE void advance(int64_t bytes) {
        UNROLLED_FOR (int p = 0; p < Points; ++p) window[p] += bytes, keep_as_is(window[p]);
    }

    ALWAYS_INLINE void start(const PackedProduct& job, const Point* points) {
        UNROLLED_FOR (int p = 0; p < Points; ++p) window[p] = job.window + points[p].window, keep_as_is(window[p]);
    }

    ALWAYS_INLINE void clear() {
        UNROLLED_FOR (int j = 0; j < Width; ++j)
            UNROLLED_FOR (int p = 0; p < Points; ++p) sum[j][p] = V{};
    }

    ALWAYS_INLINE void accumulate(const PackedProduct& job, const char* panel, int64_t panel_step, PrefetchStream& stream) {
        if (stream.at >= stream.end) next_range(stream);
        const int64_t rate = stream.rate * kUnroll;
        const char* ahead = stream.at;
        int64_t moved = 0;
        for (const Run *run = job.runs, *end = run + job.run_count; run != end; ++run) {
            const char* row = panel + run->panel;
            int64_t at = run->window, count = run->count;
            if constexpr (Width == 1 && kUnroll > 1) {
                advance(at - moved);
                moved = at + count / kUnroll * kUnroll * sizeof(T), at = 0;
            }
            if constexpr (kUnroll > 1)
                for (; count >= kUnroll; count -= kUnroll, ahead += rate) {
                    prefetch_line<2>(ahead, 0);
                    UNROLLED_FOR (int s = 0; s < kUnroll; ++s, row += panel_step) keep_as_is(row), step(at + s * sizeof(T), row);
                    if constexpr (Width == 1) advance(kUnroll * sizeof(T));
                    else at += kUnroll * sizeof(T), keep_as_is(at);
                }
            for (const int64_t last = at + count * sizeof(T); at != last; at += sizeof(T), row += panel_step) {
                keep_as_is(at);
                if constexpr (kUnroll == 1) prefetch_line<2>(ahead, 0), ahead += rate;
                step(at, row);
            }
        }
        if constexpr (Width == 1 && kUnroll > 1) advance(-moved);
        stream.at = ahead;
    }

    // One panel, of any width.
    static void sum_into(const PackedProduct& job, const Point* points, const char* panel, TileSums<T>& sums) {
        PackedTile tile;
        tile.start(job, points);
        tile.clear();
        if (job.resume) {
            UNROLLED_FOR (int p = 0; p < Points; ++p)
                UNROLLED_FOR (int j = 0; j < Width; ++j) tile.sum[j][p] = sums[p][j];
        }
        tile.accumulate(job, panel, job.panel_step, *job.stream);
        UNROLLED_FOR (int p = 0; p < Points; ++p)
            UNROLLED_FOR (int j = 0; j < Width; ++j) sums[p][j] = tile.sum[j][p];
    }

    // The panels of the first `bytes` of channels, which are whole and of this width, from the first product to the final store.
    static void run_whole(const PackedProduct& job, const Point* points, int64_t bytes, int64_t next_out) {
        constexpr int64_t kRowBytes = Width * sizeof(V);
        PackedTile tile;
        tile.start(job, points);
        const char* panel = job.panel;
        for (int64_t at = 0; at < bytes; at += kRowBytes, panel += job.next_panel) {
            const Epilogue* epilogue = job.epilogue;
            char* out = job.out + at;
            auto place = [&](int j, int p) ALWAYS_INLINE { return out + points[p].out + j * sizeof(V); };
            UNROLLED_FOR (int p = 0; p < Points; ++p)
                UNROLLED_FOR (int line = 0; line < kRowBytes; line += 64) prefetch_to_write(place(0, p), next_out + line);
            if (epilogue && epilogue->adds_residual) {
                const int64_t next_residual = next_out + epilogue->residual;
                UNROLLED_FOR (int p = 0; p < Points; ++p)
                    UNROLLED_FOR (int line = 0; line < kRowBytes; line += 64) prefetch_line<2>(place(0, p), next_residual + line);
            }
            tile.clear();
            if (job.resume) {
                UNROLLED_FOR (int p = 0; p < Points; ++p)
                    UNROLLED_FOR (int j = 0; j < Width; ++j) tile.sum[j][p] = load<V>(place(j, p));
            }
            tile.accumulate(job, panel, kRowBytes, *job.stream);
            // The places are read again, since no register is free to hold them.
            keep_as_is(points);
            if (epilogue) {
                UNROLLED_FOR (int j = 0; j < Width; ++j)
                    UNROLLED_FOR (int p = 0; p < Points; ++p)
                        tile.sum[j][p] = with_bias(tile.sum[j][p], load<V>(panel + j * sizeof(V)));
                apply_epilogue<T>(tile.sum, *epilogue, job.first_channel * sizeof(T) + at, place);
            }
            UNROLLED_FOR (int p = 0; p < Points; ++p) {
                char* to = place(0, p);
                UNROLLED_FOR (int j = 0; j < Width; ++j) store(to + j * sizeof(V), tile.sum[j][p]);
            }
        }
    }
};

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
struct PackedLoops {
    void (*sum_into)(const PackedProduct&, const Point*, const char*, TileSums<T>&);
    void (*run_whole)(const PackedProduct&, const Point*, int64_t, int64_t);
};

// `run_whole` takes long to compile, so only float32 has it, and only for the two heights that even tiles of a large box have.
template <class T, int Index>
constexpr PackedLoops<T> packed_loops() {
    constexpr int points = Index % kMaxTilePoints + 1, width = Index / kMaxTilePoints + 1;
    constexpr int tallest = width == 1 ? tile_points(1) : smaller(tile_points(width), kMaxWidePackedPoints);
    using Tile = PackedTile<T, points, width>;
    if constexpr (points > tallest) return {};
    else if constexpr (points >= tallest - 1 && sizeof(T) == 4) return {Tile::sum_into, Tile::run_whole};
    else return {Tile::sum_into, nullptr};
}

// Each tile of points visits all the panels, so that its window stays in L1 and whole pixels are written at a time.
template <class T, int... Index>
void multiply_packed_tiles(const PackedProduct& job, std::integer_sequence<int, Index...>) {
    static constexpr PackedLoops<T> kLoops[] = {packed_loops<T, Index>()...};
    static constexpr Epilogue kPlain = {};
    constexpr int64_t kBytes = sizeof(Vector<T>);
    const Epilogue& epilogue = job.epilogue ? *job.epilogue : kPlain;
    const FinishLoop finish = finish_loop<T>(epilogue);
    const int64_t channel_bytes = job.channels * sizeof(T);
    const int64_t whole_panels = channel_bytes / job.panel_step;
    TileSums<T> sums;
    Unfinished tile = {reinterpret_cast<const char*>(sums), reinterpret_cast<const char*>(kZeroBias)};
    tile.sums_pitch = sizeof sums[0], tile.bias_varies = job.epilogue ? -1 : 0, tile.has_whole_sums = true;
    in_even_tiles(job.points, job.point_count, job.height, 1, [&](int64_t size, const Point* points, int64_t tiles) {
        auto loops = [&](int64_t bytes) { return kLoops[(bytes - 1) / kBytes * kMaxTilePoints + size - 1]; };
        const auto run_whole = whole_panels ? loops(job.panel_step).run_whole : nullptr;
        const int64_t done = run_whole ? whole_panels : 0;
        for (tile.count = size; tiles > 0; --tiles, points += size) {
            const int64_t count = job.point_count, later = points - job.points + job.lead;
            const int64_t later_out =
                later < count ? job.points[later].out : job.next_out + job.points[smaller(later - count, count - 1)].out;
            tile.points = points, tile.next_out = later_out - points->out;
            if (run_whole) run_whole(job, points, done * job.panel_step, tile.next_out);
            const char* panel = job.panel + done * job.next_panel;
            for (int64_t at = done * job.panel_step; at < channel_bytes; at += job.panel_step, panel += job.next_panel) {
                tile.out = job.out + at, tile.first_channel = job.first_channel * sizeof(T) + at;
                tile.channel_bytes = smaller(job.panel_step, channel_bytes - at);
                if (job.epilogue) tile.bias = panel;
                if (job.resume) load_sums<T>(sums, tile);
                loops(tile.channel_bytes).sum_into(job, points, panel, sums);
                finish(epilogue, tile);
            }
        }
    });
}

}  // namespace
}  // namespace convdrop

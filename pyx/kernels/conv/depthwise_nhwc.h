// Depthwise convolutions and those with small square groups, on channels-last memory, read in place.
// The lanes span a pixel's channels. Each source vector is loaded once for all the taps of a kernel row that meet it,
// and a shuffle hands one input channel to all the lanes of its group.
//
// Preconditions: see NhwcRow and by_shape. Channels are dense and fill at least a vector, the stride along a row is 1, and every
// output meets the source with some tap. Padding is skipped, so the weights are finite.
#pragma once
#include "conv/depthwise_kernels.h"
#include "conv/finish.h"

namespace convdrop {
namespace {

// The `First`-th `Run` lanes of every `Group`, repeated across it.
template <int Group, int Run, int First>
struct Repeat {
    static constexpr unsigned source(int i, int, int) { return i / Group * Group + First * Run + i % Run; }
};

// `first` is a constant once the caller's loop is unrolled.
template <int Group, int Run, int First = Group / Run - 1, class V>
CONVDROP_INLINE V repeat_in_groups(V value, int first) {
    if constexpr (Group == Run) return value;
    else if constexpr (First == 0) return shuffle<Repeat<Group, Run, 0>>(value, value);
    else
        return first == First ? shuffle<Repeat<Group, Run, First>>(value, value)
                              : repeat_in_groups<Group, Run, First - 1>(value, first);
}

// A group's channels are spread in two steps, each a shuffle that needs no index register: a part, then its elements.
template <class T, int Group>
struct Spread {
    using V = Vector<T>;
    static constexpr int kInPart = smaller(Group, 16 / sizeof(T)), kParts = Group / kInPart;

    CONVDROP_INLINE V part(V pixel, int index) {
        V value = repeat_in_groups<Group, kInPart>(pixel, index);
        keep_in_register(value);
        return value;
    }
    CONVDROP_INLINE V element(V part, int index) { return repeat_in_groups<kInPart, 1>(part, index); }
};

// The columns of a tile, counted in the direction of its taps. Only the first and the last Taps - 1 can be padding.
template <int Taps, int Columns>
struct TileColumns {
    int64_t first, end;

    TileColumns(const NhwcRow& row, int64_t column)
        : first(row.tap_step > 0 ? -column : column + 1 - row.source_width), end(first + row.source_width) {}

    ALWAYS_INLINE bool holds(int e) const {
        return __builtin_expect((e >= Taps - 1 || e >= first) && (e <= Columns - Taps || e < end), 1);
    }
};

// Prefetches a vector of channels for the tile after the next, which may lie in the next row.
template <int Pixels, int Locality>
CONVDROP_INLINE void prefetch_pixels(const char* row, int64_t x, int64_t pixel, int64_t channel) {
    int64_t ahead = (x + 2 * Pixels) * pixel + channel;
    UNROLLED_FOR (int p = 0; p < Pixels; ++p, ahead += pixel) keep_as_is(ahead), prefetch_line<Locality>(row, ahead);
}

template <class T, int Taps, int Group, int Pixels>
struct NhwcTile {
    using V = Vector<T>;
    using Spreading = Spread<T, Group>;
    static constexpr int kColumns = Pixels + Taps - 1, kWeights = Taps * Group;
    static constexpr int kHeld = smaller(kWeights, kRegisters - Pixels - 1 - (Group > 1) - (Spreading::kParts > 1));

    V sum[Pixels] = {};

    // Neighbours' chains wait on each other's columns, so a row goes as two halves side by side.
    static constexpr int kHalves = Pixels * smaller(Group, 2) >= 8 ? 2 : 1, kHalf = (Pixels + kHalves - 1) / kHalves;

    ALWAYS_INLINE void add_row(const char* source, int64_t step, const char* weights, TileColumns<Taps, kColumns> columns) {
        V held[kHeld];
        UNROLLED_FOR (int i = 0; i < kHeld; ++i) held[i] = load<V>(weights + i * sizeof(V)), keep_in_register(held[i]);
        UNROLLED_FOR (int e = 0; e < kHalf + Taps - 1; ++e, source += step) {
            keep_as_is(source);
            UNROLLED_FOR (int first = 0; first < Pixels; first += kHalf) {
                if (kHeld < kWeights) keep_as_is(weights);
                if (first + e >= kColumns || !columns.holds(first + e)) continue;
                const V pixel = load<V>(source + first * step);
                UNROLLED_FOR (int part = 0; part < Spreading::kParts; ++part) {
                    const V spread = Spreading::part(pixel, part);
                    UNROLLED_FOR (int c = 0; c < Spreading::kInPart; ++c) {
                        const V value = Spreading::element(spread, c);
                        UNROLLED_FOR (int w = Taps - 1; w >= 0; --w) {
                            const int i = w * Group + part * Spreading::kInPart + c, p = first + e - w;
                            if (p >= first && p < smaller(first + kHalf, Pixels))
                                sum[p] = fma(value, i < kHeld ? held[i] : load<V>(weights + i * sizeof(V)), sum[p]);
                        }
                    }
                }
            }
        }
    }

    static void run(const NhwcRow& given, int64_t x) {
        const NhwcRow row = given;
        const int64_t lead = row.tap_step > 0 ? x : x + Pixels - 1, last = row.channels * sizeof(T) - sizeof(V);
        const int64_t step = row.tap_step * row.source_pixel, out_step = row.tap_step * row.pixel;
        const TileColumns<Taps, kColumns> columns(row, lead + row.first_tap);
        const char* newest = row.source + (row.source_row > 0 ? row.end_row - 1 : row.first_row) * row.source_row;
        const char* weights = row.factors;
        for (int64_t next = 0; next < last + kVectorBytes; next += kVectorBytes, weights += (1 + row.rows * kWeights) * sizeof(V)) {
            const int64_t channel = smaller(next, last);
            prefetch_pixels<Pixels, 2>(newest, x, row.source_pixel, channel);
            prefetch_pixels<Pixels, 2>(row.out, x, row.pixel, channel);
            NhwcTile tile;
            const char* source = row.source + ((lead + row.first_tap) * row.source_pixel + channel);
            for (int64_t h = row.first_row; h < row.end_row; ++h)
                tile.add_row(source + h * row.source_row, step, weights + (1 + h * kWeights) * sizeof(V), columns);
            const V bias = load<V>(weights);
            char* out = row.out + (lead * row.pixel + channel);
            UNROLLED_FOR (int p = 0; p < Pixels; ++p, out += out_step) {
                keep_as_is(out);
                store(out, with_bias(tile.sum[p], bias));
            }
        }
    }
};

// The largest tile of up to `most` pixels that is compiled. Each takes long to compile, so only the commonest layers have all the
// even sizes. The others have those that divide the usual widths.
constexpr int compiled_size(int most, bool all_even) {
    while (!(most <= 4 || most == 7 || most == 8 || most == 14 || (all_even && most % 2 == 0))) --most;
    return most;
}

// Covers the outputs from `x` to `end` with tiles of about one size.
template <template <int> class Tile, bool AllEven = false, int... Index>
void in_row_tiles(const NhwcRow& row, int64_t x, int64_t end, std::integer_sequence<int, Index...>) {
    static constexpr uint8_t kSizes[] = {compiled_size(Index + 1, AllEven)...};
    static constexpr void (*kByPixels[])(const NhwcRow&, int64_t) = {Tile<kSizes[Index]>::run...};
    constexpr uint32_t kMost = sizeof...(Index);
    for (uint32_t left = end - x, size; left; left -= size, x += size) {
        const uint32_t tiles = (left + kMost - 1) / kMost;
        size = kSizes[(left + tiles - 1) / tiles - 1];
        kByPixels[size - 1](row, x);
    }
}

template <class T, int Taps, int Group>
struct NhwcTiles {
    template <int Pixels>
    using Tile = NhwcTile<T, Taps, Group, Pixels>;

    static void run(const NhwcRow& row, int64_t x, int64_t end) {
        in_row_tiles < Tile,
            (Group == 1 && sizeof(T) == 4) || kRegisters<32>(row, x, end, std::make_integer_sequence<int, kRegisters >= 32 ? 14 : 8>{});
    }
};

// The shapes of has_nhwc_shape in the planner, with groups of up to Group.
template <class T, template <class, int, int> class Kernel, int Group>
void by_shape(const NhwcRow* row, int64_t first, int64_t end) {
    if constexpr (kLanes<T> == 1) return;
    else if constexpr (Group > kMaxNhwcGroup) by_shape<T, Kernel, Group / 2>(row, first, end);
    else if (row->taps == 3 && row->group == Group) Kernel<T, 3, Group>::run(*row, first, end);
    else if constexpr (Group > 1) by_shape<T, Kernel, Group / 2>(row, first, end);
    else if (row->taps == 5) Kernel<T, 5, 1>::run(*row, first, end);
    else Kernel<T, 7, 1>::run(*row, first, end);
}

}  // namespace
}  // namespace convdrop

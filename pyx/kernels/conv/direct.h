// A square kernel at stride 1 over planes, for groups with so few outputs that a tile of igemm.h would wait on its loads.
// It goes down a strip of columns. Each source vector is loaded once for all the rows of outputs that meet it, and
// their sums rotate through the registers: an output takes kernel row h while it is in place h.
//
// Preconditions: see Band. There are mask registers, 3, 5 or 7 taps on each axis, and at most kMaxDirectOutChannels outputs.
// Rows of padding are skipped, so the weights are finite.
#pragma once
#include "conv/direct_kernels.h"
#include "conv/finish.h"

namespace convdrop {
namespace {

template <class T, int Taps, int OutChannels, bool OneChannel, int Vectors, int Bytes>
struct Direct {
    using V = Vector<T, Bytes>;
    static constexpr int kCount = Bytes / sizeof(T), kColumns = Vectors * kCount;
    static constexpr int kHeld = OneChannel ? smaller(Taps * Taps, kRegisters - (Taps + 1) * Vectors - 2) : 0;

    V sum[Taps][OutChannels][Vectors] = {};
    V held[kHeld + 1];
    LaneMask masks[Taps][Vectors];

    CONVDROP_INLINE V broadcast(const char* from) { return load<T>(from) - V{}; }

    // The lanes from column `x` that lie in a row of `width`.
    CONVDROP_INLINE LaneMask inside(int64_t x, int64_t width) {
        auto below = [](int64_t lane) ALWAYS_INLINE { return (1u << (lane < 0 ? 0 : smaller(lane, kCount))) - 1; };
        return below(width - x) & ~below(-x);
    }

    ALWAYS_INLINE void add_column(const Band& band, const char* source, int w) {
        const char* weight = band.weight + w * sizeof(T);
        LaneMask mask[Vectors];
        UNROLLED_FOR (int v = 0; v < Vectors; ++v) mask[v] = masks[w][v];
        int64_t left = OneChannel ? 1 : band.channels;
        do {
            keep_as_is(weight);
            V seen[Vectors];
            UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
                if (w == 0) prefetch_line<2>(source, band.next_source + v * Bytes);
                seen[v] = load_masked<V>(source + v * Bytes, mask[v]);
            }
            UNROLLED_FOR (int o = 0; o < OutChannels; ++o)
                UNROLLED_FOR (int h = 0; h < Taps; ++h) {
                    const int tap = h * Taps + w;
                    const V factor =
                        OneChannel && tap < kHeld ? held[tap] : broadcast(weight + o * band.weight_out + h * Taps * sizeof(T));
                    UNROLLED_FOR (int v = 0; v < Vectors; ++v) sum[h][o][v] = fma(seen[v], factor, sum[h][o][v]);
                }
            source += band.source_channel, weight += band.weight_channel;
        } while (--left);
    }

    ALWAYS_INLINE void add_row(const Band& band, const char* row) {
        const int64_t step = band.tap_step * int64_t(sizeof(T));
        if constexpr (OneChannel || Taps == 3) {
            UNROLLED_FOR (int w = 0; w < Taps; ++w, row += step) add_column(band, row, w);
        } else {
            // A column of a large kernel has enough FMAs to hide a loop, and unrolling it would triple this file's compile time.
            _Pragma("GCC unroll 1") for (int w = 0; w < Taps; ++w, row += step) add_column(band, row, w);
        }
    }

    static __attribute__((noinline)) void run(const Band& band, int64_t x) {
        Direct self;
        LaneMask stored[Vectors];
        UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
            stored[v] = inside(x + v * kCount, band.out_width);
            UNROLLED_FOR (int w = 0; w < Taps; ++w)
                self.masks[w][v] = inside(x + v * kCount + band.first_tap + w * band.tap_step, band.source_width);
        }
        UNROLLED_FOR (int tap = 0; tap < kHeld; ++tap) self.held[tap] = broadcast(band.weight + tap * sizeof(T));
        // Output row `y` leaves once it has met the last row of the kernel.
        for (int64_t y = band.first_row - (Taps - 1); y < band.end_row; ++y) {
            const int64_t row = y + Taps - 1 - band.top;
            if (uint64_t(row) < uint64_t(band.source_rows))
                self.add_row(band, band.source + (row * band.source_row + (x + band.first_tap) * int64_t(sizeof(T))));
            if (y >= band.first_row) {
                char* out = band.out + (y * band.out_row + x * int64_t(sizeof(T)));
                UNROLLED_FOR (int o = 0; o < OutChannels; ++o) {
                    const V bias = broadcast(band.bias + o * band.bias_out);
                    UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
                        prefetch_line<2>(out, o * band.out_channel + band.next_out + v * Bytes);
                        store_masked(out + o * band.out_channel + v * Bytes, stored[v], with_bias(self.sum[Taps - 1][o][v], bias));
                    }
                }
            }
            UNROLLED_FOR (int h = Taps - 1; h >= 0; --h)
                UNROLLED_FOR (int o = 0; o < OutChannels; ++o)
                    UNROLLED_FOR (int v = 0; v < Vectors; ++v) self.sum[h][o][v] = h ? self.sum[h - 1][o][v] : V{};
        }
    }
};

// Half a vector takes half the time on processors that split their vectors.
template <class T, int Taps, int OutChannels, bool OneChannel = false>
void direct_strips(const Band& band) {
    constexpr int kCount = kLanes<T>, kWidest = Taps == 3 || OutChannels == 1 ? 2 : 1;
    for (int64_t x = 0; x < band.out_width; x += kWidest * kCount) {
        const int64_t left = band.out_width - x;
        if (left <= kCount / 2) Direct<T, Taps, OutChannels, OneChannel, 1, kVectorBytes / 2>::run(band, x);
        else if (left <= kCount) Direct<T, Taps, OutChannels, OneChannel, 1, kVectorBytes>::run(band, x);
        else Direct<T, Taps, OutChannels, OneChannel, kWidest, kVectorBytes>::run(band, x);
    }
}

template <class T, int Taps, int OutChannels = kMaxDirectOutChannels>
void direct_by_channels(const Band& band) {
    if constexpr (OutChannels == 1) (band.channels == 1 ? direct_strips<T, Taps, 1, true> : direct_strips<T, Taps, 1>)(band);
    else (band.out_channels == OutChannels ? direct_strips<T, Taps, OutChannels> : direct_by_channels<T, Taps, OutChannels - 1>)(band);
}

template <class T>
void direct(const Band* band) {
    if constexpr (kMaskRegisters > 0)
        (band->taps == 3 ? direct_by_channels<T, 3> : band->taps == 5 ? direct_by_channels<T, 5> : direct_by_channels<T, 7>)(*band);
}

}  // namespace
}  // namespace convdrop

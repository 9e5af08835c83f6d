// The weight gradient of the convolutions of pixels.h, at a stride of 1 or 2.
#pragma once
#include "pixels.h"

namespace convdrop {
namespace {

// Resumes every sum over Pixels outputs from `x`. Short pieces keep the reads near sequential.
template <class T, int Taps, int Group, int Stride, int Pixels>
struct PixelSums {
    using V = Vector<T>;
    using Channels = Spread<T, Group>;
    static constexpr int kColumns = (Pixels - 1) * Stride + Taps;

    V gradient[Pixels];

    ALWAYS_INLINE void add_row(const PixelRow& row, const char* source, int64_t step, char* sums, int part,
                               TileColumns<Taps, kColumns> columns) const {
        V sum[Channels::kInPart][Taps];
        auto each_sum = [&](auto use) ALWAYS_INLINE {
            UNROLLED_FOR (int c = 0; c < Channels::kInPart; ++c) {
                char* at = sums + (part * Channels::kInPart + c) * row.rows * Taps * row.tap;
                UNROLLED_FOR (int w = 0; w < Taps; ++w, at += row.tap) keep_as_is(at), use(sum[c][w], at);
            }
        };
        each_sum([](V& value, const char* at) ALWAYS_INLINE { value = load<V>(at); });
        UNROLLED_FOR (int e = 0; e < kColumns; ++e, source += step) {
            keep_as_is(source);
            const V spread = Channels::part(columns.holds(e) ? load<V>(source) : V{}, part);
            UNROLLED_FOR (int c = 0; c < Channels::kInPart; ++c) {
                const V value = Channels::element(spread, c);
                UNROLLED_FOR (int p = 0; p < Pixels; ++p)
                    if (const int w = e - p * Stride; w >= 0 && w < Taps) sum[c][w] = fma(value, gradient[p], sum[c][w]);
            }
        }
        each_sum([](V value, char* at) ALWAYS_INLINE { store(at, value + V{}); });
    }

    static __attribute__((noinline)) void run(const PixelRow& given, int64_t x) {
        static constexpr V kZeros = {};
        const PixelRow row = given;
        const int64_t column = x * Stride + row.first_tap;
        const TileColumns<Taps, kColumns> columns(row, column);
        for (int64_t channel = 0; channel < row.channels * int64_t(sizeof(T)); channel += sizeof(V)) {
            PixelSums piece;
            UNROLLED_FOR (int back = 1; back <= Stride; ++back)
                fetch_pixels<Pixels * Stride, 3>(row.source + (row.end_row - back) * row.source_row, x * Stride, row.source_pixel,
                                                 channel);
            fetch_pixels<Pixels, 3>(row.factors, x, row.pixel, channel);
            const char* gradient = row.factors + x * row.pixel + channel;
            UNROLLED_FOR (int p = 0; p < Pixels; ++p, gradient += row.pixel)
                keep_as_is(gradient), piece.gradient[p] = load<V>(gradient);
            for (int64_t h = 0; h < row.rows; ++h) {
                const bool inside = h >= row.first_row && h < row.end_row;
                const char* source = inside ? row.source + (h * row.source_row + column * row.source_pixel + channel)
                                            : reinterpret_cast<const char*>(&kZeros);
                UNROLLED_FOR (int part = 0; part < Channels::kParts; ++part)
                    piece.add_row(row, source, inside ? row.source_pixel : 0, row.out + h * Taps * row.tap + channel, part, columns);
            }
        }
    }
};

template <class T, int Taps, int Group>
struct PixelPieces {
    template <int Stride, int Pixels>
    static void run(const PixelRow& row, int64_t x, int64_t end) {
        for (; end - x >= Pixels; x += Pixels) PixelSums<T, Taps, Group, Stride, Pixels>::run(row, x);
        if constexpr (Pixels > 1) run<Stride, (Pixels + 1) / 2>(row, x, end);
    }
    static void run(const PixelRow& row, int64_t x, int64_t end) {
        // With only three chains in a kernel row, the pieces must be short for the next row's to overlap them.
        constexpr int kMost = Taps * Group == 3 ? 4 : kRegisters >= 32 ? 14 : 7;
        row.stride == 1 ? run<1, kMost>(row, x, end) : run<2, smaller(kMost, 7)>(row, x, end);
    }
};

}  // namespace
}  // namespace convdrop

// The weight gradient of the convolutions of depthwise_nhwc.h, at a stride of 1 or 2.
//
// Preconditions: see NhwcRow and by_shape. Channels are dense and fill whole vectors, and `out` holds the sums so far.
// Every output meets a column of the source with some tap, and a call stays within one chunk. Padding is multiplied as zeros.
#pragma once
#include "conv/depthwise_nhwc.h"
#include "conv/depthwise_weight_grad_kernels.h"

namespace convdrop {
namespace {

// Resumes every sum over Pixels outputs from `x`. Short pieces keep the reads near sequential.
template <class T, int Taps, int Group, int Stride, int Pixels>
struct NhwcWeightGrad {
    using V = Vector<T>;
    using Spreading = Spread<T, Group>;
    static constexpr int kColumns = (Pixels - 1) * Stride + Taps, kChains = Taps * Spreading::kInPart;
    // Depthwise kernel rows go side by side until they have the chains to hide the FMA's latency.
    static constexpr int kRows = kRegisters < 32 || Group > 1 ? 1 : (8 + kChains) / kChains;

    V gradient[Pixels];

    template <int Rows>
    ALWAYS_INLINE void add_rows(const NhwcRow& row, int64_t h, int64_t start, int64_t channel, int part,
                                TileColumns<Taps, kColumns> columns) const {
        static constexpr V kZeros = {};
        const char* source[Rows];
        int64_t step[Rows];
        UNROLLED_FOR (int r = 0; r < Rows; ++r) {
            const bool inside = h + r >= row.first_row && h + r < row.end_row;
            source[r] = reinterpret_cast<const char*>(&kZeros), step[r] = inside ? row.source_pixel : 0;
            if (inside) source[r] = row.source + (((row.top + h + r) & row.wrap) * row.source_row + start + channel);
        }
        V sum[Spreading::kInPart][Rows * Taps];
        auto each_sum = [&](auto use) ALWAYS_INLINE {
            UNROLLED_FOR (int c = 0; c < Spreading::kInPart; ++c) {
                char* at = row.out + ((part * Spreading::kInPart + c) * row.rows + h) * Taps * row.tap + channel;
                UNROLLED_FOR (int tap = 0; tap < Rows * Taps; ++tap, at += row.tap) keep_as_is(at), use(sum[c][tap], at);
            }
        };
        each_sum([](V& value, const char* at) ALWAYS_INLINE { value = load<V>(at); });
        UNROLLED_FOR (int e = 0; e < kColumns; ++e)
            UNROLLED_FOR (int r = 0; r < Rows; source[r] += step[r], ++r) {
                keep_as_is(source[r]);
                const V spread = Spreading::part(columns.holds(e) ? load<V>(source[r]) : V{}, part);
                UNROLLED_FOR (int c = 0; c < Spreading::kInPart; ++c) {
                    const V value = Spreading::element(spread, c);
                    UNROLLED_FOR (int w = Taps - 1; w >= 0; --w)
                        if (const int p = (e - w) / Stride; e >= w && (e - w) % Stride == 0 && p < Pixels)
                            sum[c][r * Taps + w] = fma(value, gradient[p], sum[c][r * Taps + w]);
                }
            }
        each_sum([](V value, char* at) ALWAYS_INLINE { store(at, value + V{}); });
    }

    static void run(const NhwcRow& row, int64_t x) {
        const int64_t column = x * Stride + row.first_tap, start = column * row.source_pixel;
        const TileColumns<Taps, kColumns> columns(row, column);
        for (int64_t channel = 0; channel < row.channels * int64_t(sizeof(T)); channel += sizeof(V)) {
            if (row.wrap < 0) {
                for (int back = 1; back <= Stride; ++back)
                    prefetch_pixels<Pixels * Stride, 3>(row.source + (row.end_row - back) * row.source_row, x * Stride,
                                                        row.source_pixel, channel);
                prefetch_pixels<Pixels, 3>(row.factors, x, row.pixel, channel);
            }
            NhwcWeightGrad piece;
            const char* gradient = row.factors + x * row.pixel + channel;
            UNROLLED_FOR (int p = 0; p < Pixels; ++p, gradient += row.pixel)
                keep_as_is(gradient), piece.gradient[p] = load<V>(gradient);
            int64_t h = 0;
            if constexpr (kRows > 1)
                for (; h + kRows <= row.rows; h += kRows) {
                    if (row.ahead) prefetch_some(*row.ahead, kRows * Pixels * kChains);
                    piece.add_rows<kRows>(row, h, start, channel, 0, columns);
                }
            for (; h < row.rows; ++h) {
                if (row.ahead) prefetch_some(*row.ahead, Pixels * Taps * Group);
                UNROLLED_FOR (int part = 0; part < Spreading::kParts; ++part) piece.add_rows<1>(row, h, start, channel, part, columns);
            }
        }
    }
};

template <class T, int Taps, int Group>
struct NhwcWeightGradPieces {
    template <int Pixels>
    using Next = NhwcWeightGrad<T, Taps, Group, 1, Pixels>;
    template <int Pixels>
    using Strided = NhwcWeightGrad<T, Taps, Group, 2, Pixels>;

    static void run(const NhwcRow& row, int64_t x, int64_t end) {
        // A 3x3 depthwise kernel is bound by memory, which streams best to short pieces.
        constexpr int kMost = Taps * Group == 3 ? 4 : kRegisters >= 32 ? 14 : 7;
        if (row.stride == 1) in_row_tiles<Next>(row, x, end, std::make_integer_sequence<int, kMost>{});
        else in_row_tiles<Strided>(row, x, end, std::make_integer_sequence<int, 4>{});
    }
};

// A vector holds at least two groups: one alone is faster in the micro-kernel.
template <class T>
constexpr auto nhwc_weight_grad = by_shape<T, NhwcWeightGradPieces, kLanes<T> / 2>;

}  // namespace
}  // namespace convdrop

// 3x3 depthwise convolution with padding of at most 1 on each side, read in place.
// It has so little arithmetic for each byte that packing a window would double its time.
//
// Preconditions: see Plane. The stride is 1 or 2, and the lanes' axis is dense and at least a vector long.
#pragma once
#include "conv/depthwise_kernels.h"
#include "conv/finish.h"

namespace convdrop {
namespace {

// The lanes span a row of one plane, or with ChannelsLast the channels of one pixel.
template <class T, bool ChannelsLast, int Stride, bool Transposed>
struct Depthwise3x3 {
    using V = Vector<T>;
    static constexpr int kSize = sizeof(T), kCount = kLanes<T>, kRows = 4, kPhases = Transposed ? Stride : 1;
    static constexpr int kFirstRow = kPhases == 2 ? 0 : -1, kAdvance = Transposed ? 1 : Stride;
    static constexpr int kSourceRows = kPhases == 2 ? kRows / 2 + 1 : (kRows - 1) * Stride + 3;
    // Wide tiles gain little at stride 2, and each takes long to compile.
    static constexpr bool kHasWideTiles = ChannelsLast && Stride == 1 && !Transposed && kSize == 4 && kCount > 1;
    static constexpr int kPixels = 3;

    const char* source[kSourceRows];
    char* out[kRows];
    int64_t source_pixel, out_pixel;
    int64_t next_source, next_out;  // where the next band starts in the plane

    // What the three taps of a kernel row see. At an edge, a zero takes the place of the neighbour.
    template <bool AtLeft, bool AtRight>
    ALWAYS_INLINE void load_taps(V (&seen)[3], const char* at) const {
        V left, middle, right;
        if constexpr (ChannelsLast) {
            middle = load<V>(at);
            left = AtLeft || kPhases == 2 ? V{} : load<V>(at - source_pixel);
            right = AtRight ? V{} : load<V>(at + source_pixel);
        } else if constexpr (kAdvance == 2) {
            middle = load_alternate<V, 0>(at), right = load_alternate<V, 1>(at);
            left = AtLeft ? shuffle<Shift<-1>>(V{}, right) : load_alternate<V, 0>(at - kSize);
        } else {
            middle = load<V>(at);
            left = AtLeft || kPhases == 2 ? shuffle<Shift<-1>>(V{}, middle) : load<V>(at - kSize);
            right = AtRight ? shuffle<Shift<1>>(middle, V{}) : load<V>(at + kSize);
        }
        seen[0] = Transposed ? right : left, seen[1] = middle, seen[2] = kPhases == 2 ? middle : Transposed ? left : right;
    }

    template <bool AtLeft, bool AtRight>
    ALWAYS_INLINE void tile(const V (&weights)[10], int64_t from, int64_t to, const Epilogue* epilogue = nullptr,
                            int64_t channel = 0) const {
        V sum[kRows][kPhases] = {};
        // Each output meets its taps in row-major order; a transposed kernel reads the rows upwards.
        UNROLLED_FOR (int turn = 0; turn < kSourceRows; ++turn) {
            const int e = Transposed ? kSourceRows - 1 - turn : turn, row = e + kFirstRow;
            V seen[3];
            load_taps<AtLeft, AtRight>(seen, source[e] + from);
            UNROLLED_FOR (int w = 0; w < 3; ++w) {
                keep_in_register(seen[w]);
                UNROLLED_FOR (int r = 0; r < kRows; ++r) {
                    const int h = Transposed ? r + 1 - row * Stride : row + 1 - r * Stride, phase = (w + 1) % kPhases;
                    if (h >= 0 && h < 3) sum[r][phase] = fma(seen[w], weights[3 * h + w], sum[r][phase]);
                }
            }
        }
        V finished[1][kRows * kPhases], (&values)[kRows * kPhases] = finished[0];
        UNROLLED_FOR (int i = 0; i < kRows * kPhases; ++i) values[i] = with_bias(sum[i / kPhases][i % kPhases], weights[9]);
        auto place = [&](int i) ALWAYS_INLINE { return out[i / kPhases] + to + i % kPhases * (ChannelsLast ? out_pixel : sizeof(V)); };
        if constexpr (ChannelsLast && !Transposed)
            if (epilogue) apply_epilogue<T>(finished, *epilogue, channel, [&](int, int i) ALWAYS_INLINE { return place(i); });
        UNROLLED_FOR (int i = 0; i < kRows * kPhases; ++i) {
            if constexpr (kPhases == 1 || ChannelsLast) store(place(i), values[i]);
            else store(place(i), i % 2 ? shuffle<Zip<1>>(values[i - 1], values[i]) : shuffle<Zip<0>>(values[i], values[i + 1]));
        }
    }

    // kPixels neighbours in each row, none at an edge. They share a kernel row's weights, and most of their columns.
    // The packed taps and then the bias follow each other at one pitch.
    ALWAYS_INLINE void wide_tile(const Plane& plane, int64_t x, int64_t channel) const {
        const int64_t from = (x - 1) * source_pixel + channel, to = x * out_pixel + channel;
        const char* weight = plane.weight + channel;
        V sum[1][kRows * kPixels] = {};
        UNROLLED_FOR (int h = 0; h < 3; ++h) {
            V held[3];
            UNROLLED_FOR (int w = 0; w < 3; ++w, weight += plane.weight_column) held[w] = load<V>(weight), keep_as_is(weight);
            UNROLLED_FOR (int r = 0; r < kRows; ++r) {
                const char* at = source[r + h] + from;
                UNROLLED_FOR (int e = 0; e < kPixels + 2; ++e) {
                    keep_as_is(at);
                    V value = load<V>(at + e % 3 * source_pixel);
                    if (e % 3 == 2) at += 3 * source_pixel;
                    keep_in_register(value);
                    UNROLLED_FOR (int p = 0; p < kPixels; ++p)
                        if (const int w = e - p; w >= 0 && w < 3)
                            sum[0][r * kPixels + p] = fma(value, held[w], sum[0][r * kPixels + p]);
                }
            }
        }
        const V bias = load<V>(weight);
        UNROLLED_FOR (V& each : sum[0]) each = with_bias(each, bias);
        auto place = [&](int, int i) ALWAYS_INLINE { return out[i / kPixels] + to + i % kPixels * out_pixel; };
        if (plane.epilogue) apply_epilogue<T>(sum, *plane.epilogue, channel, place);
        UNROLLED_FOR (int i = 0; i < kRows * kPixels; ++i) store(place(0, i), sum[0][i]);
    }

    CONVDROP_INLINE void load_weights(V (&weights)[10], const Plane& plane, int64_t channel) {
        UNROLLED_FOR (int tap = 0; tap < 9; ++tap)
            weights[tap] = fetch<T, !ChannelsLast>(plane.weight + channel + tap / 3 * plane.weight_row + tap % 3 * plane.weight_column);
        weights[9] = fetch<T, !ChannelsLast>(plane.bias + channel);
    }

    template <bool AtLeft, bool AtRight>
    ALWAYS_INLINE void step(const Plane& plane, V (&weights)[10], int64_t x) const {
        if constexpr (ChannelsLast) {
            for (int64_t next = 0; next < plane.channels; next += kCount) {
                const int64_t channel = smaller(next, plane.channels - kCount) * kSize;
                load_weights(weights, plane, channel);
                tile<AtLeft, AtRight>(weights, x * kAdvance * source_pixel + channel, x * kPhases * out_pixel + channel, plane.epilogue,
                                      channel);
            }
        } else {
            // The band's rows are too short for the hardware to see streams in them. Usually the next band follows in memory.
            constexpr int kSourceShare = kRows / kPhases * kAdvance * kAdvance, kOutShare = kRows * kPhases;
            UNROLLED_FOR (int at = 0; at < kSourceShare * kCount * kSize; at += 64)
                prefetch_line(plane.source, next_source + x * kSourceShare * kSize + at);
            UNROLLED_FOR (int at = 0; at < kOutShare * kCount * kSize; at += 64)
                prefetch_line(plane.out, next_out + x * kOutShare * kSize + at);
            tile<AtLeft, AtRight>(weights, x * kAdvance * kSize, x * kPhases * kSize);
        }
    }

    static void run(const Plane& given) {
        const Plane plane = given;
        const int64_t width = ChannelsLast ? 1 : kCount, last = plane.steps - width;
        Depthwise3x3 band;
        V weights[10];
        band.source_pixel = plane.source_pixel, band.out_pixel = plane.out_pixel;
        load_weights(weights, plane, 0);
        for (int64_t y = plane.first_row; y < plane.end_row; y += kRows) {
            UNROLLED_FOR (int e = 0; e < kSourceRows; ++e) {
                const int64_t row = (Transposed ? y / Stride : y * Stride) + kFirstRow + 1 - plane.top + e;
                band.source[e] = uint64_t(row) < uint64_t(plane.source_rows) ? plane.source + row * plane.source_row : plane.zeros;
                band.source[e] += (1 - plane.left) * plane.source_pixel;
            }
            UNROLLED_FOR (int r = 0; r < kRows; ++r)
                band.out[r] = y + r < plane.end_row ? plane.out + (y + r) * plane.out_row : plane.spare;
            band.next_source = ((Transposed ? y / Stride : y * Stride) + kSourceRows - 1) * plane.source_row + 1024;
            band.next_out = (y + kRows) * plane.out_row + 1024;
            if (last == 0 && plane.left && plane.pads_right) {
                band.step<true, true>(plane, weights, 0);
                continue;
            }
            if (plane.left) band.step<true, false>(plane, weights, 0);
            const int64_t end = plane.pads_right ? last : plane.steps;
            int64_t x = plane.left * width;
            if constexpr (kHasWideTiles)
                for (; plane.is_cached && x + kPixels <= end; x += kPixels)
                    for (int64_t next = 0; next < plane.channels; next += kCount)
                        band.wide_tile(plane, x, smaller(next, plane.channels - kCount) * kSize);
            for (; x < end; x += width) band.step<false, false>(plane, weights, smaller(x, last));
            if (plane.pads_right) band.step<false, true>(plane, weights, last);
        }
    }
};

template <class T, bool ChannelsLast>
void depthwise_3x3(const Plane& plane) {
    if (plane.transposed)
        (plane.stride == 1 ? Depthwise3x3<T, ChannelsLast, 1, true>::run : Depthwise3x3<T, ChannelsLast, 2, true>::run)(plane);
    else (plane.stride == 1 ? Depthwise3x3<T, ChannelsLast, 1, false>::run : Depthwise3x3<T, ChannelsLast, 2, false>::run)(plane);
}

template <class T>
void depthwise_3x3(const Plane* plane) {
    if (plane->channels) depthwise_3x3<T, true>(*plane);
    else if constexpr (kLanes<T> > 1) depthwise_3x3<T, false>(*plane);
}

}  // namespace
}  // namespace convdrop

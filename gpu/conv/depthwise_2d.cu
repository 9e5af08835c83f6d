// depthwise.cu for the usual layers: up to two axes, and 32-bit offsets. A thread makes a strip of four points, for one channel
// where rows lie along memory, or for four where channels do. Phases are as in window.cu, but come from a table.
#pragma once
#include "conv/epilogue.cu"

namespace convdrop {

constexpr int kMostPhases = 4;  // on one axis

struct PlaneAxis {
    int source_size, source_stride, target_stride;
    int point_step, tap_step, period, weight_step;
    SmallDivisor points, phases;  // the last axis counts strips for points
    struct Phase {
        int origin, first_weight, taps, points;
    } table[kMostPhases];
};

struct PlaneParameters {
    T* target;
    const T *source, *weights;
    Epilogue epilogue;
    unsigned threads;
    int source_batch_stride, source_channel_stride, target_batch_stride, target_channel_stride;
    int weight_group_stride, weight_out_stride;
    SmallDivisor channels, out_channels;  // the first counts a thread's channels as one
    PlaneAxis rows, columns;
};

template <int Lanes>
struct alignas(Lanes == 4 ? 16 : sizeof(T)) LanesOf {
    T at[Lanes];
};

// Bit e of `inside` says whether element e of the window is in the source. The others are zeros.
template <int Length, int Lead>
CONVDROP_INLINE void load_window(LanesOf<1> (&values)[Length], const T* first, int, unsigned inside) {
    // With the usual padding, the quads after the lead are aligned.
    constexpr int kInQuads = (Length - Lead) / 4 * 4;
    constexpr unsigned kQuadBits = ((1u << kInQuads) - 1) << Lead;
    UNROLLED_FOR (int e = 0; e < Length; ++e)
        if (!(kQuadBits >> e & 1)) values[e].at[0] = inside >> e & 1 ? first[e] : T(0);
    if ((inside & kQuadBits) == kQuadBits && is_vector(first + Lead, 1, 4)) {
        UNROLLED_FOR (int e = Lead; e < Lead + kInQuads; e += 4) {
            const Quad quad = *(const Quad*)(first + e);
            UNROLLED_FOR (int i = 0; i < 4; ++i) values[e + i].at[0] = quad.at[i];
        }
    } else {
        UNROLLED_FOR (int e = Lead; e < Lead + kInQuads; ++e) values[e].at[0] = inside >> e & 1 ? first[e] : T(0);
    }
}

template <int Length, int Lead>
CONVDROP_INLINE void load_window(LanesOf<4> (&values)[Length], const T* first, int stride, unsigned inside) {
    UNROLLED_FOR (int e = 0; e < Length; ++e, first += stride) values[e] = inside >> e & 1 ? *(const LanesOf<4>*)first : LanesOf<4>{};
}

// Step is the columns' point_step, or -1 where that is 1 and taps walk down the source.
// Requires: no phase has more than Taps on the last axis. With one lane, the source's columns have stride 1. With four, the
// source and the weights have whole, aligned quads of channels, and each group has one out channel.
template <int Lanes, int Taps, int Step>
CONVDROP_INLINE void depthwise_2d(unsigned number, const PlaneParameters& p) {
    constexpr int kStep = Step < 0 ? 1 : Step, kLength = 3 * kStep + Taps;
    if (number >= p.threads) return;
    const PlaneAxis &rows = p.rows, &columns = p.columns;
    unsigned channel = Lanes == 4 ? 4 * p.channels.take(number) : 0;
    const int column = 4 * columns.points.take(number), row = rows.points.take(number);
    const int column_phase = columns.phases.take(number), row_phase = rows.phases.take(number);
    if (Lanes == 1) channel = p.channels.take(number);
    const PlaneAxis::Phase across = columns.table[column_phase], down = rows.table[row_phase];
    if (row >= down.points || column >= across.points) return;

    unsigned group = channel;
    const int sample = number, out = Lanes == 1 ? p.out_channels.take(group) : 0;
    const int first = across.origin + column * kStep - (Step < 0 ? Taps - 1 : 0), row_step = rows.tap_step * rows.source_stride;
    int at = down.origin + row * rows.point_step;
    const T* source = p.source + (sample * p.source_batch_stride + int(group) * p.source_channel_stride + at * rows.source_stride +
                                  first * columns.source_stride);
    const T* weights =
        p.weights + (int(group) * p.weight_group_stride + out * p.weight_out_stride + down.first_weight + across.first_weight);
    unsigned in_row = 0;
    UNROLLED_FOR (int e = 0; e < kLength; ++e) in_row |= unsigned(unsigned(first + e) < unsigned(columns.source_size)) << e;

    LanesOf<Lanes> sums[4] = {};
    ROLLED_FOR (int left = down.taps; left > 0; --left, at += rows.tap_step, source += row_step, weights += rows.weight_step) {
        LanesOf<Lanes> values[kLength], factors[Taps];
        load_window<kLength, Taps / 2>(values, source, columns.source_stride, unsigned(at) < unsigned(rows.source_size) ? in_row : 0);
        UNROLLED_FOR (int k = 0; k < Taps; ++k)
            factors[k] = k < across.taps ? *(const LanesOf<Lanes>*)(weights + k * columns.weight_step) : LanesOf<Lanes>{};
        UNROLLED_FOR (int k = 0; k < Taps; ++k)
            UNROLLED_FOR (int s = 0; s < 4; ++s)
                UNROLLED_FOR (int lane = 0; lane < Lanes; ++lane) {
                    const T value = values[kStep * s + (Step < 0 ? Taps - 1 - k : k)].at[lane];
                    if (k < across.taps) sums[s].at[lane] = fused(value, factors[k].at[lane], sums[s].at[lane]);
                }
    }
    UNROLLED_FOR (int lane = 0; lane < Lanes; ++lane) {
        const auto finish = p.epilogue.of(channel + lane);
        UNROLLED_FOR (int s = 0; s < 4; ++s) sums[s].at[lane] = finish(sums[s].at[lane]);
    }
    const int count = least(across.points - column, 4);
    const int64_t step = int64_t(columns.period) * columns.target_stride;
    const int offset = sample * p.target_batch_stride + int(channel) * p.target_channel_stride +
                       (row * rows.period + row_phase) * rows.target_stride +
                       (column * columns.period + column_phase) * columns.target_stride;
    if constexpr (Lanes == 1) {
        p.epilogue.store(p.target, offset, step, count, {{sums[0].at[0], sums[1].at[0], sums[2].at[0], sums[3].at[0]}});
    } else {
        UNROLLED_FOR (int s = 0; s < 4; ++s) {
            const Quad quad = {{sums[s].at[0], sums[s].at[1], sums[s].at[2], sums[s].at[3]}};
            if (s < count) p.epilogue.store(p.target, offset + s * step, p.target_channel_stride, 4, quad);
        }
    }
}

#define CONVDROP_PLANE(name, lanes, taps, step) \
    CONVDROP_KERNEL(name, PlaneParameters, kThreads) { depthwise_2d<lanes, taps, step>(small_thread_number(first_block), p); }
#define CONVDROP_PLANES(layout, lanes, taps)               \
    CONVDROP_PLANE(layout##_##taps##_by_1, lanes, taps, 1) \
    CONVDROP_PLANE(layout##_##taps##_by_2, lanes, taps, 2) \
    CONVDROP_PLANE(layout##_##taps##_back, lanes, taps, -1)
CONVDROP_PLANES(nchw, 1, 3)
CONVDROP_PLANES(nchw, 1, 7)
CONVDROP_PLANES(nhwc, 4, 3)
CONVDROP_PLANES(nhwc, 4, 7)

}  // namespace convdrop

// What the weight gradient's kernels share. Each sums over one chunk of positions, and common/pairwise.cu merges the chunks.
// Partial sums are [chunk][out channel][tap][channel], with `pitch` channels.
#pragma once
#include "common/strided.cu"

namespace convdrop {

constexpr int kChunk = kWeightGradChunk;

struct WeightGradAxis {
    int64_t input_size, x_stride, g_stride, stride, padding, dilation;
    Divisor outputs, kernel;
    Divisor padded;  // the length of the padded input that the kernel reaches
};

// An output position, with the corner of its receptive field.
template <class Coordinate>
struct OutputPosition {
    int64_t x, g;
    Coordinate at[3];
};

struct WeightGradProblem {
    T* partials;
    const T *x, *g;
    int64_t first_chunk;
    int64_t positions, groups, channels, out_channels, taps;
    int64_t x_batch_stride, x_channel_stride, g_batch_stride, g_channel_stride;
    Divisor pitch;
    WeightGradAxis axes[3];

    CONVDROP_METHOD int64_t rows() const { return taps * pitch.value; }
    CONVDROP_METHOD T* sums(int64_t chunk, int64_t out_channel) const {
        return partials + (chunk * groups * out_channels + out_channel) * rows();
    }
    CONVDROP_METHOD int64_t start(int64_t chunk) const { return (first_chunk + chunk) * kChunk; }
    CONVDROP_METHOD int length(int64_t chunk) const { return int(least<int64_t>(positions - start(chunk), kChunk)); }

    template <class Coordinate>
    CONVDROP_METHOD OutputPosition<Coordinate> position(int64_t number) const {
        OutputPosition<Coordinate> position{};
        UNROLLED_FOR (int a = 2; a >= 0; --a) {
            int64_t index = axes[a].outputs.take(number), at = index * axes[a].stride - axes[a].padding;
            position.at[a] = Coordinate(at);
            position.x += uint64_t(at) * axes[a].x_stride;  // may wrap far into the padding, and wraps back before it is used
            position.g += index * axes[a].g_stride;
        }
        position.x += uint64_t(number) * x_batch_stride;
        position.g += number * g_batch_stride;
        return position;
    }

    template <class Coordinate, int Block>
    CONVDROP_METHOD void tabulate(int64_t chunk, OutputPosition<Coordinate> (&table)[kChunk]) const {
        ROLLED_FOR (int k = threadIdx.x; k < length(chunk); k += Block) table[k] = position<Coordinate>(start(chunk) + k);
        __syncthreads();
    }
};

// One tap of one channel, as a move from a position's corner. Coordinates are unsigned, so one comparison tests both bounds.
template <class Coordinate>
struct ChannelTap {
    uint64_t offset;
    Coordinate steps[3];

    CONVDROP_METHOD ChannelTap(const WeightGradProblem& p, int64_t tap, int64_t channel) : offset(channel * p.x_channel_stride) {
        UNROLLED_FOR (int a = 2; a >= 0; --a) {
            uint64_t step = p.axes[a].kernel.take(tap) * p.axes[a].dilation;
            steps[a] = Coordinate(step);
            offset += step * p.axes[a].x_stride;
        }
    }

    CONVDROP_METHOD bool inside(const WeightGradProblem& p, const OutputPosition<Coordinate>& position) const {
        bool inside = true;
        UNROLLED_FOR (int a = 0; a < 3; ++a) inside &= position.at[a] + steps[a] < Coordinate(p.axes[a].input_size);
        return inside;
    }

    CONVDROP_METHOD const T* source(const WeightGradProblem& p, const OutputPosition<Coordinate>& position) const {
        return p.x + int64_t(offset + position.x);
    }
};

}  // namespace convdrop

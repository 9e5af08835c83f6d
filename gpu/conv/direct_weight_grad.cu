// The weight gradient of what the other kernels do not take, such as coordinates past 2^30.
#pragma once
#include "conv/chunks.cu"

namespace convdrop {

struct DirectChunkParameters {
    WeightGradProblem grad;
    Divisor blocks, rows, column_quads;
};

// A thread runs the chains of four out channels.
// Requires: pitch == channels, and `blocks` is the count of blocks for one chunk.
CONVDROP_KERNEL(chunk_direct, DirectChunkParameters, kThreads) {
    __shared__ OutputPosition<uint64_t> table[kChunk];
    const WeightGradProblem& grad = p.grad;
    int64_t chunk = first_block + blockIdx.x, number = p.blocks.take(chunk) * kThreads + threadIdx.x;
    grad.tabulate<uint64_t, kThreads>(chunk, table);
    int64_t row = p.rows.take(number), out = 4 * p.column_quads.take(number), group = number;
    if (group >= grad.groups) return;

    int64_t tap_number = row, channel = grad.pitch.take(tap_number), out_channel = group * grad.out_channels + out;
    ChannelTap<uint64_t> tap(grad, tap_number, group * grad.channels + channel);
    int count = quad_count(grad.out_channels - out);
    const T* g = grad.g + out_channel * grad.g_channel_stride;
    Quad sums{};
#pragma unroll 4
    for (int k = 0; k < grad.length(chunk); ++k) {
        T value = tap.inside(grad, table[k]) ? *tap.source(grad, table[k]) : T(0);
        UNROLLED_FOR (int o = 0; o < 4; ++o)
            sums.at[o] = fused(value, g[table[k].g + least(o, count - 1) * grad.g_channel_stride], sums.at[o]);
    }
    store_quad(grad.sums(chunk, out_channel) + row, grad.rows(), count, sums);
}

}  // namespace convdrop

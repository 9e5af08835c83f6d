// The weight gradient of depthwise layers and small groups, which have too few chains to fill a tile.
#pragma once
#include "conv/chunks.cu"

namespace convdrop {

constexpr int kPatchBytes = 45056;  // 44 KiB: with `corners`, just under the 48 that a block may declare

struct PatchParameters {
    WeightGradProblem grad;
    Divisor rows, block_out_channels, column_blocks, group_blocks;
    int64_t block_groups;
    int64_t slab;              // positions that are staged at a time
    int64_t x_pitch, g_pitch;  // of a channel in shared memory
    int64_t reach;             // from a position's corner to past its last tap
    Divisor sample_positions;
    SmallDivisor outputs[3], padded[3];
};

// A position's corner in the padded input, taken as one row-major line, and its offset in the output gradient.
struct PatchPosition {
    unsigned corner = 0;
    int64_t g = 0;

    CONVDROP_METHOD PatchPosition(const PatchParameters& p, unsigned number) {
        unsigned step = 1;
        UNROLLED_FOR (int a = 2; a >= 0; --a) {
            const unsigned index = p.outputs[a].take(number);
            corner += index * unsigned(p.grad.axes[a].stride) * step;
            g += index * p.grad.axes[a].g_stride;
            step *= p.padded[a].value;
        }
        corner += number * step;
        g += number * p.grad.g_batch_stride;
    }
};

CONVDROP_INLINE void stage_channels(T* staged, int pitch, const T* source, int64_t stride, int channels, bool inside) {
#pragma unroll 2
    for (int channel = 0; channel < channels; channel += 4) {
        Quad quad = load_quad(source + channel * stride, stride, inside ? channels - channel : 0);
        UNROLLED_FOR (int i = 0; i < 4; ++i)
            if (channel + i < channels) staged[(channel + i) * pitch] = quad.at[i];
    }
}

// A block stages a stretch of the padded input for a few channels, and each thread runs one chain over it, with no bounds to check.
// Requires: pitch == channels; a block has at most kThreads chains; its slabs of both operands fit in kPatchBytes;
// coordinates, and the elements of one padded channel of one sample, are below 2^30.
CONVDROP_KERNEL(chunk_patches, PatchParameters, kThreads) {
    __shared__ T staged[kPatchBytes / sizeof(T)];
    __shared__ int corners[kChunk];
    const WeightGradProblem& grad = p.grad;
    int64_t block = first_block + blockIdx.x, first_out = p.column_blocks.take(block) * p.block_out_channels.value;
    int64_t first_group = p.group_blocks.take(block) * p.block_groups, chunk = block;
    int groups = int(least(p.block_groups, grad.groups - first_group)),
        out_channels = int(least(p.block_out_channels.value, grad.out_channels - first_out));
    // A block with several groups has all of their out channels, so its channels are one range in each operand.
    int x_channels = groups * int(grad.channels), g_channels = groups * out_channels;
    int64_t first_out_channel = first_group * grad.out_channels + first_out;
    T* staged_g = staged + x_channels * p.x_pitch;

    int64_t g_channel = threadIdx.x, row = p.rows.take(g_channel), tap = row, channel = grad.pitch.take(tap), step = 1;
    bool has_chain = g_channel < g_channels;
    const T* own_x = staged + (p.block_out_channels.quotient(g_channel) * grad.channels + channel) * p.x_pitch;
    const T* own_g = staged_g + g_channel * p.g_pitch;
    UNROLLED_FOR (int a = 2; a >= 0; --a) {
        own_x += grad.axes[a].kernel.take(tap) * grad.axes[a].dilation * step;
        step *= grad.axes[a].padded.value;
    }

    // Positions are counted from the start of the chunk's first sample, so that the loops divide in 32 bits.
    int64_t sample = grad.start(chunk);
    const unsigned first = unsigned(p.sample_positions.take(sample));
    const T* x = grad.x + sample * grad.x_batch_stride + first_group * grad.channels * grad.x_channel_stride;
    const T* g = grad.g + sample * grad.g_batch_stride + first_out_channel * grad.g_channel_stride;
    T sum = 0;
    for (int done = 0; done < grad.length(chunk); done += int(p.slab)) {
        const int length = least(grad.length(chunk) - done, int(p.slab));
        const unsigned start = first + done, base = PatchPosition(p, start).corner;
        const int span = int(PatchPosition(p, start + length - 1).corner - base + p.reach);
        for (int k = threadIdx.x; k < length; k += kThreads) {
            const PatchPosition position(p, start + k);
            corners[k] = int(position.corner - base);
            stage_channels(staged_g + k, int(p.g_pitch), g + position.g, grad.g_channel_stride, g_channels, true);
        }
        for (int k = threadIdx.x; k < span; k += kThreads) {
            unsigned number = base + k;
            int64_t offset = 0;
            bool inside = true;
            UNROLLED_FOR (int a = 2; a >= 0; --a) {
                const int at = int(p.padded[a].take(number)) - int(grad.axes[a].padding);
                inside &= unsigned(at) < unsigned(grad.axes[a].input_size);
                offset += at * grad.axes[a].x_stride;
            }
            stage_channels(staged + k, int(p.x_pitch), x + offset + number * grad.x_batch_stride, grad.x_channel_stride, x_channels,
                           inside);
        }
        __syncthreads();
#pragma unroll 8
        for (int k = 0; k < (has_chain ? length : 0); ++k) sum = fused(own_x[corners[k]], own_g[k], sum);
        __syncthreads();
    }
    if (has_chain) grad.sums(chunk, first_out_channel + g_channel)[row] = sum;
}

}  // namespace convdrop

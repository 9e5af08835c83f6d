// The weight gradient of each chunk of positions. pairwise.cu merges them.
// Partial sums are [chunk][out channel][tap][channel], with `pitch` channels.
#pragma once
#include "tile.cu"

namespace convdrop {

constexpr int kChunk = kWeightGradChunk;

struct Slide {
    int64_t input_size, x_stride, g_stride, stride, padding, dilation;
    Divisor outputs, kernel;
    Divisor padded;  // the length of the padded input that the kernel reaches
};

// An output position, with the corner of its receptive field.
template <class Coordinate>
struct Position {
    int64_t x, g;
    Coordinate at[3];
};

struct WeightGrad {
    T* partials;
    const T *x, *g;
    int64_t first_chunk;
    int64_t positions, groups, channels, outs, taps;
    int64_t x_batch_stride, x_channel_stride, g_batch_stride, g_channel_stride;
    Divisor pitch;
    Slide axes[3];

    CONVDROP_METHOD int64_t rows() const { return taps * pitch.value; }
    CONVDROP_METHOD T* sums(int64_t chunk, int64_t out_channel) const {
        return partials + (chunk * groups * outs + out_channel) * rows();
    }
    CONVDROP_METHOD int64_t start(int64_t chunk) const { return (first_chunk + chunk) * kChunk; }
    CONVDROP_METHOD int length(int64_t chunk) const { return int(least<int64_t>(positions - start(chunk), kChunk)); }

    template <class Coordinate>
    CONVDROP_METHOD Position<Coordinate> position(int64_t number) const {
        Position<Coordinate> position{};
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
    CONVDROP_METHOD void tabulate(int64_t chunk, Position<Coordinate> (&table)[kChunk]) const {
        ROLLED_FOR (int k = threadIdx.x; k < length(chunk); k += Block) table[k] = position<Coordinate>(start(chunk) + k);
        __syncthreads();
    }
};

// One tap of one channel, as a move from a position's corner. Coordinates are unsigned, so one comparison finds both sides.
template <class Coordinate>
struct Tap {
    uint64_t offset;
    Coordinate steps[3];

    CONVDROP_METHOD Tap(const WeightGrad& p, int64_t tap, int64_t channel) : offset(channel * p.x_channel_stride) {
        UNROLLED_FOR (int a = 2; a >= 0; --a) {
            uint64_t step = p.axes[a].kernel.take(tap) * p.axes[a].dilation;
            steps[a] = Coordinate(step);
            offset += step * p.axes[a].x_stride;
        }
    }

    CONVDROP_METHOD bool inside(const WeightGrad& p, const Position<Coordinate>& position) const {
        bool inside = true;
        UNROLLED_FOR (int a = 0; a < 3; ++a) inside &= position.at[a] + steps[a] < Coordinate(p.axes[a].input_size);
        return inside;
    }

    CONVDROP_METHOD const T* source(const WeightGrad& p, const Position<Coordinate>& position) const {
        return p.x + int64_t(offset + position.x);
    }
};

// Each thread keeps to one quad of channels, for several positions. Neighbouring threads follow the operand's memory.
template <class Tile, int Width>
struct PositionLoader {
    static constexpr int kAcross = Width / 4, kLines = Tile::kBlock / kAcross, kQuads = Tile::kDepth / kLines;
    int across, line;
    Quad quads[kQuads];

    CONVDROP_METHOD explicit PositionLoader(bool along_channels)
        : across(along_channels ? threadIdx.x % kAcross : threadIdx.x / kLines),
          line(along_channels ? threadIdx.x / kAcross : threadIdx.x % kLines) {}

    CONVDROP_METHOD void store(Quad (&panel)[Tile::kDepth][kAcross + 1]) const {
        UNROLLED_FOR (int i = 0; i < kQuads; ++i) panel[line + i * kLines][across] = quads[i];
    }
};

template <class Tile>
struct InputLoader : PositionLoader<Tile, Tile::kRows> {
    const WeightGrad& p;
    const Position<uint32_t>* table;
    int length, count;
    Tap<uint32_t> tap;

    CONVDROP_METHOD InputLoader(const WeightGrad& p, const Position<uint32_t>* table, int length, int64_t group, int first_row)
        : PositionLoader<Tile, Tile::kRows>(p.x_channel_stride == 1), p(p), table(table), length(length), tap(p, 0, 0) {
        int64_t number = first_row + 4 * this->across, channel = p.pitch.take(number);
        count = number < p.taps ? int(p.channels - channel) : 0;
        tap = Tap<uint32_t>(p, number, group * p.channels + channel);
    }

    CONVDROP_METHOD void fetch(int done) {
        UNROLLED_FOR (int i = 0; i < InputLoader::kQuads; ++i) {
            int k = done + this->line + i * this->kLines;
            const auto& position = table[least(k, length - 1)];
            this->quads[i] = load_quad(tap.source(p, position), p.x_channel_stride, k < length && tap.inside(p, position) ? count : 0);
        }
    }
};

template <class Tile>
struct GradientLoader : PositionLoader<Tile, Tile::kColumns> {
    const WeightGrad& p;
    const Position<uint32_t>* table;
    int length, count;
    const T* source;

    CONVDROP_METHOD GradientLoader(const WeightGrad& p, const Position<uint32_t>* table, int length, int64_t group, int first_out)
        : PositionLoader<Tile, Tile::kColumns>(p.g_channel_stride == 1), p(p), table(table), length(length) {
        int out = first_out + 4 * this->across;
        count = int(p.outs) - out;
        source = p.g + (group * p.outs + out) * p.g_channel_stride;
    }

    CONVDROP_METHOD void fetch(int done) {
        UNROLLED_FOR (int i = 0; i < GradientLoader::kQuads; ++i) {
            int k = done + this->line + i * this->kLines;
            this->quads[i] = load_quad(source + table[least(k, length - 1)].g, p.g_channel_stride, k < length ? count : 0);
        }
    }
};

struct Blocked {
    WeightGrad grad;
    Divisor row_blocks, column_blocks, group_blocks;
};

// Rows are taps and channels, columns are outs, and the reduction is the chunk.
template <class Tile>
CONVDROP_INLINE void tiled_chunk(int64_t block, const Blocked& blocked) {
    __shared__ Position<uint32_t> table[kChunk];
    const WeightGrad& p = blocked.grad;
    int first_row = int(blocked.row_blocks.take(block)) * Tile::kRows,
        first_out = int(blocked.column_blocks.take(block)) * Tile::kColumns;
    int64_t group = blocked.group_blocks.take(block), chunk = block;
    int length = p.length(chunk);
    p.tabulate<uint32_t, Tile::kBlock>(chunk, table);
    T* sums = p.sums(chunk, group * p.outs + first_out) + first_row;

    Tile tile;
    tile.multiply(length, InputLoader<Tile>(p, table, length, group, first_row),
                  GradientLoader<Tile>(p, table, length, group, first_out));
    UNROLLED_FOR (int j = 0; j < 4 * Tile::kColumnQuads; ++j)
        UNROLLED_FOR (int quad = 0; quad < Tile::kRowQuads; ++quad) {
            int row = 4 * Tile::row_quad(quad), column = 4 * Tile::column_quad(j / 4) + j % 4;
            if (first_row + row < p.rows() && first_out + column < p.outs)
                *(Quad*)(sums + column * p.rows() + row) = tile.down(quad, j);
        }
}

#define CONVDROP_CHUNK(name, ...)                                                         \
    CONVDROP_KERNEL(chunk_##name, Blocked, (Tile<__VA_ARGS__>::kBlock), kResidentTiles) { \
        tiled_chunk<Tile<__VA_ARGS__>>(first_block + blockIdx.x, p);                      \
    }
CONVDROP_TILES(CONVDROP_CHUNK)

struct Patches {
    WeightGrad grad;
    Divisor rows, block_outs, column_blocks, group_blocks;
    int64_t block_groups;
    int64_t slab;              // positions that are staged at a time
    int64_t x_pitch, g_pitch;  // of a channel in shared memory
    int64_t reach;             // from a position's corner to past its last tap
};

// A position's corner, in the padded input taken as one row-major line.
CONVDROP_INLINE int64_t padded_offset(const WeightGrad& p, int64_t number) {
    int64_t offset = 0, step = 1;
    UNROLLED_FOR (int a = 2; a >= 0; --a) {
        offset += p.axes[a].outputs.take(number) * p.axes[a].stride * step;
        step *= p.axes[a].padded.value;
    }
    return offset + number * step;
}

CONVDROP_INLINE void stage_channels(T* staged, int pitch, const T* source, int64_t stride, int channels, bool inside) {
#pragma unroll 2
    for (int channel = 0; channel < channels; channel += 4) {
        Quad quad = load_quad(source + channel * stride, stride, inside ? channels - channel : 0);
        UNROLLED_FOR (int i = 0; i < 4; ++i)
            if (channel + i < channels) staged[(channel + i) * pitch] = quad.at[i];
    }
}

// For depthwise layers and small groups, whose few chains share no product. A block stages a stretch of the padded input
// for a few channels, and each thread runs one chain over it, with no bounds to check.
CONVDROP_KERNEL(chunk_patches, Patches, kThreads) {
    __shared__ T staged[CONVDROP_PATCH_BYTES / sizeof(T)];
    __shared__ int corners[kChunk];
    const WeightGrad& grad = p.grad;
    int64_t block = first_block + blockIdx.x, first_out = p.column_blocks.take(block) * p.block_outs.value;
    int64_t first_group = p.group_blocks.take(block) * p.block_groups, chunk = block;
    int groups = int(least(p.block_groups, grad.groups - first_group)), outs = int(least(p.block_outs.value, grad.outs - first_out));
    // A block with several groups has all of their outs, so its channels are one range in each operand.
    int x_channels = groups * int(grad.channels), g_channels = groups * outs;
    int64_t first_out_channel = first_group * grad.outs + first_out;
    T* staged_g = staged + x_channels * p.x_pitch;

    int64_t g_channel = threadIdx.x, row = p.rows.take(g_channel), tap = row, channel = grad.pitch.take(tap), step = 1;
    bool has_chain = g_channel < g_channels;
    const T* my_x = staged + (p.block_outs.quotient(g_channel) * grad.channels + channel) * p.x_pitch;
    const T* my_g = staged_g + g_channel * p.g_pitch;
    UNROLLED_FOR (int a = 2; a >= 0; --a) {
        my_x += grad.axes[a].kernel.take(tap) * grad.axes[a].dilation * step;
        step *= grad.axes[a].padded.value;
    }

    T sum = 0;
    for (int done = 0; done < grad.length(chunk); done += int(p.slab)) {
        int length = least(grad.length(chunk) - done, int(p.slab));
        int64_t start = grad.start(chunk) + done, base = padded_offset(grad, start);
        int span = int(padded_offset(grad, start + length - 1) - base + p.reach);
        for (int k = threadIdx.x; k < length; k += kThreads) {
            corners[k] = int(padded_offset(grad, start + k) - base);
            const T* source = grad.g + grad.position<int64_t>(start + k).g + first_out_channel * grad.g_channel_stride;
            stage_channels(staged_g + k, int(p.g_pitch), source, grad.g_channel_stride, g_channels, true);
        }
        for (int k = threadIdx.x; k < span; k += kThreads) {
            int64_t number = base + k, offset = first_group * grad.channels * grad.x_channel_stride;
            bool inside = true;
            UNROLLED_FOR (int a = 2; a >= 0; --a) {
                int64_t at = grad.axes[a].padded.take(number) - grad.axes[a].padding;
                inside &= within(at, grad.axes[a].input_size);
                offset += at * grad.axes[a].x_stride;
            }
            stage_channels(staged + k, int(p.x_pitch), grad.x + offset + number * grad.x_batch_stride, grad.x_channel_stride,
                           x_channels, inside);
        }
        __syncthreads();
#pragma unroll 8
        for (int k = 0; k < (has_chain ? length : 0); ++k) sum = fused(my_x[corners[k]], my_g[k], sum);
        __syncthreads();
    }
    if (has_chain) grad.sums(chunk, first_out_channel + g_channel)[row] = sum;
}

struct Direct {
    WeightGrad grad;
    Divisor blocks, rows, column_quads;
};

// For what the others do not take, such as coordinates past 32 bits. A thread runs the chains of four outs.
CONVDROP_KERNEL(chunk_direct, Direct, kThreads) {
    __shared__ Position<uint64_t> table[kChunk];
    const WeightGrad& grad = p.grad;
    int64_t chunk = first_block + blockIdx.x, number = p.blocks.take(chunk) * kThreads + threadIdx.x;
    grad.tabulate<uint64_t, kThreads>(chunk, table);
    int64_t row = p.rows.take(number), out = 4 * p.column_quads.take(number), group = number;
    if (group >= grad.groups) return;

    int64_t tap_number = row, channel = grad.pitch.take(tap_number), out_channel = group * grad.outs + out;
    Tap<uint64_t> tap(grad, tap_number, group * grad.channels + channel);
    int count = quad_count(grad.outs - out);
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

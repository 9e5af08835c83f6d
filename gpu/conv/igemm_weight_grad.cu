// The weight gradient as the product of an im2col matrix that is never built and the output gradient.
#pragma once
#include "conv/chunks.cu"
#include "conv/micro_kernel.cu"

namespace convdrop {

// Each thread keeps to one quad of channels, for several positions. Neighbouring threads follow the operand's memory.
template <class BlockTile, int Width>
struct PositionLoader {
    static constexpr int kAcross = Width / 4, kLines = BlockTile::kBlock / kAcross, kQuads = BlockTile::kDepth / kLines;
    int across, line;
    Quad quads[kQuads];

    CONVDROP_METHOD explicit PositionLoader(bool along_channels)
        : across(along_channels ? threadIdx.x % kAcross : threadIdx.x / kLines),
          line(along_channels ? threadIdx.x / kAcross : threadIdx.x % kLines) {}

    // One run covers any chunk, since no thread changes its tap.
    CONVDROP_METHOD int start_run(int) const { return 2 * kChunk; }

    CONVDROP_METHOD void store(Quad (&panel)[BlockTile::kDepth][kAcross + 1]) const {
        UNROLLED_FOR (int i = 0; i < kQuads; ++i) panel[line + i * kLines][across] = quads[i];
    }
};

template <class BlockTile>
struct InputLoader : PositionLoader<BlockTile, BlockTile::kRows> {
    const WeightGradProblem& p;
    const OutputPosition<uint32_t>* table;
    int length, count;
    ChannelTap<uint32_t> tap;

    CONVDROP_METHOD InputLoader(const WeightGradProblem& p, const OutputPosition<uint32_t>* table, int length, int64_t group,
                                int first_row)
        : PositionLoader<BlockTile, BlockTile::kRows>(p.x_channel_stride == 1), p(p), table(table), length(length), tap(p, 0, 0) {
        int64_t number = first_row + 4 * this->across, channel = p.pitch.take(number);
        count = number < p.taps ? int(p.channels - channel) : 0;
        tap = ChannelTap<uint32_t>(p, number, group * p.channels + channel);
    }

    CONVDROP_METHOD void fetch(int done) {
        UNROLLED_FOR (int i = 0; i < InputLoader::kQuads; ++i) {
            int k = done + this->line + i * this->kLines;
            const auto& position = table[least(k, length - 1)];
            this->quads[i] = load_quad(tap.source(p, position), p.x_channel_stride, k < length && tap.inside(p, position) ? count : 0);
        }
    }
};

template <class BlockTile>
struct GradientLoader : PositionLoader<BlockTile, BlockTile::kColumns> {
    const WeightGradProblem& p;
    const OutputPosition<uint32_t>* table;
    int length, count;
    const T* source;

    CONVDROP_METHOD GradientLoader(const WeightGradProblem& p, const OutputPosition<uint32_t>* table, int length, int64_t group,
                                   int first_out)
        : PositionLoader<BlockTile, BlockTile::kColumns>(p.g_channel_stride == 1), p(p), table(table), length(length) {
        int out = first_out + 4 * this->across;
        count = int(p.out_channels) - out;
        source = p.g + (group * p.out_channels + out) * p.g_channel_stride;
    }

    CONVDROP_METHOD void fetch(int done) {
        UNROLLED_FOR (int i = 0; i < GradientLoader::kQuads; ++i) {
            int k = done + this->line + i * this->kLines;
            this->quads[i] = load_quad(source + table[least(k, length - 1)].g, p.g_channel_stride, k < length ? count : 0);
        }
    }
};

struct TiledChunkParameters {
    WeightGradProblem grad;
    Divisor row_blocks, column_blocks, group_blocks;
};

// Rows are taps and channels, columns are out channels, and the reduction is the chunk.
// Requires: `pitch` is a multiple of 4, `partials` is aligned to a quad, and coordinates, rows and columns are below 2^30.
template <class BlockTile>
CONVDROP_INLINE void tiled_chunk(int64_t block, const TiledChunkParameters& blocked) {
    __shared__ OutputPosition<uint32_t> table[kChunk];
    __shared__ typename BlockTile::SharedPanels panels;
    const WeightGradProblem& p = blocked.grad;
    int first_row = int(blocked.row_blocks.take(block)) * BlockTile::kRows,
        first_out = int(blocked.column_blocks.take(block)) * BlockTile::kColumns;
    int64_t group = blocked.group_blocks.take(block), chunk = block;
    int length = p.length(chunk);
    p.tabulate<uint32_t, BlockTile::kBlock>(chunk, table);
    T* sums = p.sums(chunk, group * p.out_channels + first_out) + first_row;

    BlockTile tile;
    tile.multiply(panels, length, InputLoader<BlockTile>(p, table, length, group, first_row),
                  GradientLoader<BlockTile>(p, table, length, group, first_out));
    UNROLLED_FOR (int j = 0; j < BlockTile::kThreadColumns; ++j)
        UNROLLED_FOR (int quad = 0; quad < BlockTile::kRowPieces; ++quad) {
            int row = BlockTile::row(4 * quad), column = BlockTile::column(j);
            if (first_row + row < p.rows() && first_out + column < p.out_channels)
                *(Quad*)(sums + column * p.rows() + row) = tile.down(quad, j);
        }
}

#define CONVDROP_CHUNK(name, ...)                                                                           \
    CONVDROP_KERNEL(chunk_##name, TiledChunkParameters, (BlockTile<__VA_ARGS__>::kBlock), kResidentTiles) { \
        tiled_chunk<BlockTile<__VA_ARGS__>>(first_block + blockIdx.x, p);                                   \
    }
CONVDROP_TILES(CONVDROP_CHUNK)

}  // namespace convdrop

// The forward convolution and the input gradient, as the product of an im2col matrix that is never built and packed weights.
#pragma once
#include "conv/micro_kernel.cu"
#include "conv/panels.cu"

namespace convdrop {

template <class BlockTile>
struct PointTable {
    struct alignas(16) Corner {
        uint32_t at[kAxes];
    } corners[BlockTile::kRows];
    int64_t sources[BlockTile::kRows], targets[BlockTile::kRows];
    int taps[kAxes];
    // Only the final store reads these two. In registers, they would take some from the product's sums.
    int out_channels;  // from the tile's first column on
    int64_t channel;   // the target's, for that column

    CONVDROP_METHOD bool exists(int row) const { return corners[row].at[0] != kNowhere; }
};

// Each thread keeps to one quad of a panel's depth, so it follows a single tap and channel, for several points.
template <class BlockTile>
struct SourceLoader {
    static constexpr int kDepthQuads = BlockTile::kDepth / 4, kLanes = BlockTile::kBlock / kDepthQuads,
                         kQuads = BlockTile::kRows / kLanes;
    const ProductParameters& p;
    const PointTable<BlockTile>& table;
    int line, lane, channel, tap[kAxes];
    const T* rows[kQuads];  // null in the padding
    Quad quads[kQuads];

    CONVDROP_METHOD SourceLoader(const ProductParameters& p, const PointTable<BlockTile>& table)
        : p(p), table(table), tap{0, 0, -1}, rows{} {
        bool along_channels = p.reads(kChannels) || p.reads(kChannelQuads);
        line = 4 * (along_channels ? threadIdx.x % kDepthQuads : threadIdx.x / kLanes);
        lane = along_channels ? threadIdx.x / kDepthQuads : threadIdx.x % kLanes;
        channel = int(p.packing.depth.value) + line;
    }

    // Quad i of a thread is four lines of one row, or under kPointQuads four rows of one line.
    CONVDROP_METHOD unsigned item(int i) const { return lane + i * kLanes; }
    CONVDROP_METHOD int row_of(int i) const { return p.reads(kPointQuads) ? 4 * item(i) % BlockTile::kRows : item(i); }
    CONVDROP_METHOD int line_of(int i) const { return p.reads(kPointQuads) ? 4 * item(i) / BlockTile::kRows : 0; }

    CONVDROP_METHOD void change_tap() {
        ROLLED_FOR (int depth = int(p.packing.depth.value); channel >= depth; channel -= depth) {
            if (++tap[2] < table.taps[2]) continue;
            tap[2] = 0;
            if (++tap[1] < table.taps[1]) continue;
            tap[1] = 0;
            ++tap[0];
        }
        bool is_tap = tap[0] < table.taps[0];
        int steps[kAxes];
        const T* source = p.window.source;
        UNROLLED_FOR (int a = 0; a < kAxes; ++a) {
            steps[a] = is_tap ? tap[a] * int(p.window.axes[a].tap_step) : 0;
            source += steps[a] * p.window.axes[a].source_stride;
        }
        UNROLLED_FOR (int i = 0; i < kQuads; ++i) {
            auto corner = table.corners[row_of(i)];
            bool inside = is_tap;
            UNROLLED_FOR (int a = 0; a < kAxes; ++a) inside &= corner.at[a] + steps[a] < uint32_t(p.window.axes[a].source_size);
            rows[i] = inside ? source + table.sources[row_of(i)] + line_of(i) * p.window.source_channel_stride : nullptr;
        }
    }

    CONVDROP_METHOD void fetch(int) {
        if (channel >= int(p.packing.depth.value)) change_tap();
        int64_t stride = p.window.source_channel_stride, offset = channel * stride;
        int left = int(p.window.channels) - channel;
        if (p.reads(kChannelQuads) || p.reads(kPointQuads)) {
            UNROLLED_FOR (int i = 0; i < kQuads; ++i)
                quads[i] = rows[i] && line_of(i) < left ? *(const Quad*)(rows[i] + offset) : Quad{};
        } else {
            UNROLLED_FOR (int i = 0; i < kQuads; ++i) quads[i] = gather_quad(rows[i] + offset, stride, rows[i] ? left : 0);
        }
        channel += BlockTile::kDepth;
    }

    CONVDROP_METHOD void store(typename BlockTile::LeftPanel& panel) const {
        UNROLLED_FOR (int i = 0; i < kQuads; ++i) {
            if (p.reads(kPointQuads)) panel[line + line_of(i)][row_of(i) / 4] = quads[i];
            else
                UNROLLED_FOR (int j = 0; j < 4; ++j) panel[line + j][item(i) / 4].at[item(i) % 4] = quads[i].at[j];
        }
    }
};

template <class BlockTile>
struct WeightLoader {
    static constexpr int kLanes = BlockTile::kColumns / 4, kLines = BlockTile::kBlock / kLanes, kQuads = BlockTile::kDepth / kLines;
    const T* next;
    int64_t step;
    int lines_left;  // none for a thread past the last column
    Quad quads[kQuads];

    CONVDROP_METHOD WeightLoader(const T* packed, int64_t pitch, int first_out, int depth) : step(kLines * pitch) {
        int line = threadIdx.x / kLanes, out = first_out + threadIdx.x % kLanes * 4;
        next = packed + line * pitch + out;
        lines_left = out < pitch ? depth - line : 0;
    }

    CONVDROP_METHOD void fetch(int done) {
        UNROLLED_FOR (int i = 0; i < kQuads; ++i, next += step) quads[i] = done + i * kLines < lines_left ? *(const Quad*)next : Quad{};
    }

    CONVDROP_METHOD void store(typename BlockTile::RightPanel& panel) const {
        UNROLLED_FOR (int i = 0; i < kQuads; ++i) panel[threadIdx.x / kLanes + i * kLines][threadIdx.x % kLanes] = quads[i];
    }
};

template <class BlockTile>
CONVDROP_INLINE void store_tile(BlockTile& tile, const GatherWindow& window, const PointTable<BlockTile>& table) {
    int64_t stride = window.target_channel_stride, channel = table.channel;
    int out_channels = table.out_channels;
    UNROLLED_FOR (int j = 0; j < 4 * BlockTile::kColumnQuads; ++j) {
        T bias = window.bias_of(channel + least(4 * BlockTile::column_quad(j / 4) + j % 4, out_channels - 1));
        UNROLLED_FOR (int i = 0; i < 4 * BlockTile::kRowQuads; ++i) tile.sums[i][j] = finish(tile.sums[i][j], bias);
    }
    UNROLLED_FOR (int quad = 0; quad < BlockTile::kRowQuads; ++quad) {
        int row = 4 * BlockTile::row_quad(quad);
        T* target = window.target + channel * stride;
        bool adjacent = true;
        UNROLLED_FOR (int i = 0; i < 4; ++i) adjacent &= table.exists(row + i) && table.targets[row + i] == table.targets[row] + i;
        if (adjacent && is_vector(target + table.targets[row], 1, 4) && stride % 4 == 0) {
            UNROLLED_FOR (int j = 0; j < 4 * BlockTile::kColumnQuads; ++j) {
                int column = 4 * BlockTile::column_quad(j / 4) + j % 4;
                if (column < out_channels) *(Quad*)(target + table.targets[row] + column * stride) = tile.down(quad, j);
            }
            continue;
        }
        UNROLLED_FOR (int i = 0; i < 4; ++i)
            UNROLLED_FOR (int j = 0; j < BlockTile::kColumnQuads; ++j) {
                int column = 4 * BlockTile::column_quad(j);
                if (table.exists(row + i))
                    store_quad(target + table.targets[row + i] + column * stride, stride, out_channels - column,
                               tile.along(4 * quad + i, j));
            }
    }
}

// Blocks that read the same part of the source are neighbours: columns first, then groups, phases and rows.
// Requires: pack_weights has filled `packed`; coordinates, the packed depth and the pitch are below 2^30;
// `load_order` suits the source's strides and alignment.
template <class BlockTile>
CONVDROP_INLINE void tiled_product(int64_t block, const ProductParameters& p) {
    __shared__ PointTable<BlockTile> table;
    const GatherWindow& window = p.window;
    int first_out = int(p.column_blocks.take(block)) * BlockTile::kColumns;
    int64_t group = window.groups.take(block);
    StridePhase phases[kAxes];
    window.take_phases(block, phases);
    if (int row = threadIdx.x; row < BlockTile::kRows) {
        GatherPoint point = window.point(block * BlockTile::kRows + row, phases);
        table.corners[row] = {{point.exists ? uint32_t(point.at[0]) : kNowhere, uint32_t(point.at[1]), uint32_t(point.at[2])}};
        table.sources[row] = point.source + group * window.channels * window.source_channel_stride;
        table.targets[row] = point.target;
    }
    if (threadIdx.x == 0) {
        UNROLLED_FOR (int a = 0; a < kAxes; ++a) table.taps[a] = int(phases[a].taps);
        table.out_channels = int(window.out_channels) - first_out;
        table.channel = group * window.out_channels + first_out;
    }
    __syncthreads();

    int depth = table.taps[0] * table.taps[1] * table.taps[2] * int(p.packing.depth.value);
    const T* packed = p.packed + p.packing.offset(window, group, phases);
    BlockTile tile;
    tile.multiply(depth, SourceLoader<BlockTile>(p, table), WeightLoader<BlockTile>(packed, p.packing.pitch, first_out, depth));
    store_tile(tile, window, table);
}

#define CONVDROP_PRODUCT(name, ...)                                                                        \
    CONVDROP_KERNEL(product_##name, ProductParameters, (BlockTile<__VA_ARGS__>::kBlock), kResidentTiles) { \
        tiled_product<BlockTile<__VA_ARGS__>>(first_block + blockIdx.x, p);                                \
    }
CONVDROP_TILES(CONVDROP_PRODUCT)

}  // namespace convdrop

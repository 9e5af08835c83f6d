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
// Order = kPoints also serves the load order kChannels, since the two differ only in which thread takes what.
template <class BlockTile, LoadOrder Order>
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
        bool along_channels = Order == kChannelQuads || (Order == kPoints && p.reads(kChannels));
        line = 4 * (along_channels ? threadIdx.x % kDepthQuads : threadIdx.x / kLanes);
        lane = along_channels ? threadIdx.x / kDepthQuads : threadIdx.x % kLanes;
        channel = int(p.packing.depth.value) + line;
    }

    // Quad i of a thread is four lines of one row, or under kPointQuads four rows of one line.
    CONVDROP_METHOD unsigned item(int i) const { return lane + i * kLanes; }
    CONVDROP_METHOD int row_of(int i) const { return Order == kPointQuads ? 4 * item(i) % BlockTile::kRows : item(i); }
    CONVDROP_METHOD int line_of(int i) const { return Order == kPointQuads ? 4 * item(i) / BlockTile::kRows : 0; }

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

    // A run is the panels in which no thread changes its tap, or else one panel.
    CONVDROP_METHOD int start_run(int done) {
        const int channels = int(p.packing.depth.value);
        if (channel >= channels) change_tap();
        int64_t taps = done;
        const int left = channels - int(p.packing.depth.take(taps));
        return left < BlockTile::kDepth ? BlockTile::kDepth : left / BlockTile::kDepth * BlockTile::kDepth;
    }

    CONVDROP_METHOD void fetch(int) {
        int64_t stride = Order == kChannelQuads ? 1 : p.window.source_channel_stride, offset = channel * stride;
        int left = int(p.window.channels) - channel;
        if constexpr (Order != kPoints) {
            UNROLLED_FOR (int i = 0; i < kQuads; ++i)
                quads[i] = rows[i] && line_of(i) < left ? *(const Quad*)(rows[i] + offset) : Quad{};
        } else {
            UNROLLED_FOR (int i = 0; i < kQuads; ++i) quads[i] = gather_quad(rows[i] + offset, stride, rows[i] ? left : 0);
        }
        channel += BlockTile::kDepth;
    }

    CONVDROP_METHOD void store(typename BlockTile::LeftPanel& panel) const {
        UNROLLED_FOR (int i = 0; i < kQuads; ++i) {
            if constexpr (Order == kPointQuads) panel[line + line_of(i)][row_of(i) / 4] = quads[i];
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
    const Epilogue& epilogue = window.epilogue;
    const int64_t stride = window.target_channel_stride, channel = table.channel;
    const int out_channels = table.out_channels;
    UNROLLED_FOR (int j = 0; j < BlockTile::kThreadColumns; ++j) {
        const auto finish = epilogue.of(channel + least(BlockTile::column(j), out_channels - 1));
        UNROLLED_FOR (int i = 0; i < BlockTile::kThreadRows; ++i) tile.sums[i][j] = finish(tile.sums[i][j]);
    }
    auto offset = [&](int row, int column) { return table.targets[row] + (channel + column) * stride; };
    if constexpr (BlockTile::kPiece < 4) {
        UNROLLED_FOR (int i = 0; i < BlockTile::kThreadRows; ++i)
            UNROLLED_FOR (int j = 0; j < BlockTile::kThreadColumns; ++j)
                if (const int row = BlockTile::row(i), column = BlockTile::column(j); table.exists(row) && column < out_channels)
                    epilogue.store(window.target, offset(row, column), tile.sums[i][j]);
    } else {
        // Each round stores the first 4 by 4 sums, and then moves the others up. Unrolled, the epilogue would be most of the kernel.
        ROLLED_FOR (int square = 0; square < BlockTile::kRowPieces * BlockTile::kColumnPieces; ++square) {
            const int row = 4 * BlockTile::row_piece(square % BlockTile::kRowPieces);
            const int column = 4 * BlockTile::column_piece(square / BlockTile::kRowPieces);
            bool goes_down = stride != 1;
            UNROLLED_FOR (int i = 0; i < 4; ++i) goes_down &= table.exists(row + i) && table.targets[row + i] == table.targets[row] + i;
            UNROLLED_FOR (int i = 0; i < 4; ++i) {
                const int count = goes_down ? 4 * (column + i < out_channels) : table.exists(row + i) ? out_channels - column : 0;
                Quad quad;
                UNROLLED_FOR (int j = 0; j < 4; ++j) quad.at[j] = goes_down ? tile.sums[j][i] : tile.sums[i][j];
                const int64_t first = goes_down ? offset(row, column + i) : offset(row + i, column);
                if (count > 0) epilogue.store(window.target, first, goes_down ? 1 : stride, count, quad);
            }
            tile.drop_first_square();
        }
    }
}

// Blocks that read the same part of the source are neighbours: columns first, then groups, phases and rows.
// Requires: pack_weights has filled `packed`; coordinates, the packed depth and the pitch are below 2^30;
// `load_order` suits the source's strides and alignment.
template <class BlockTile>
CONVDROP_INLINE void tiled_product(int64_t block, const ProductParameters& p) {
    static_assert(BlockTile::kBlock >= BlockTile::kRows, "each row of the table is filled by a thread of its own");
    __shared__ PointTable<BlockTile> table;
    __shared__ typename BlockTile::SharedPanels panels;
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
    const WeightLoader<BlockTile> weights(packed, p.packing.pitch, first_out, depth);
    // A loop for each order, so that none tests for the others.
    if (p.reads(kChannelQuads)) tile.multiply(panels, depth, SourceLoader<BlockTile, kChannelQuads>(p, table), weights);
    else if (p.reads(kPointQuads)) tile.multiply(panels, depth, SourceLoader<BlockTile, kPointQuads>(p, table), weights);
    else tile.multiply(panels, depth, SourceLoader<BlockTile, kPoints>(p, table), weights);
    store_tile(tile, window, table);
}

#define CONVDROP_PRODUCT(name, ...)                                                                        \
    CONVDROP_KERNEL(product_##name, ProductParameters, (BlockTile<__VA_ARGS__>::kBlock), kResidentTiles) { \
        tiled_product<BlockTile<__VA_ARGS__>>(first_block + blockIdx.x, p);                                \
    }
CONVDROP_TILES(CONVDROP_PRODUCT)
CONVDROP_THIN_TILES(CONVDROP_PRODUCT)

}  // namespace convdrop

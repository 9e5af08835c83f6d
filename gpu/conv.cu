// The forward convolution and the input gradient, as the product of an im2col matrix that is never built and packed weights.
#pragma once
#include "tile.cu"
#include "window.cu"

namespace convdrop {

// Packed weights are [group][tap][channel][out], with each phase's taps together. Zeros fill the channels up to a multiple
// of 4, so that a quad of the reduction has one tap, and the outs to a multiple of 8, so that lines are whole sectors.
struct Packing {
    int64_t taps, pitch;
    Divisor depth;  // padded channels

    CONVDROP_METHOD int64_t offset(const Window& window, int64_t group, const Phase (&phases)[kAxes]) const {
        int64_t tap = 0, taps_outside = 1;
        UNROLLED_FOR (int a = 0; a < kAxes; ++a) {
            tap = tap * window.axes[a].kernel.value + taps_outside * window.axes[a].taps_before(phases[a].first_tap);
            taps_outside *= phases[a].taps;
        }
        return (group * taps + tap) * depth.value * pitch;
    }
};

struct Pack {
    T* packed;
    Window window;
    Packing packing;
    Divisor octets;
};

// Pairs of threads write a sector, and neighbouring pairs read neighbouring taps and channels.
CONVDROP_KERNEL(pack_weights, Pack, kThreads) {
    const Window& window = p.window;
    int64_t number = thread_number(first_block) / 2, source = 0, tap = 0, taps_inside = 1;
    Phase phases[kAxes];
    UNROLLED_FOR (int a = kAxes - 1; a >= 0; --a) {
        const Axis& axis = window.axes[a];
        int64_t round = axis.kernel.take(number);
        source += round * axis.weight_stride;
        phases[a].first_tap = axis.tap_period.take(round);
        phases[a].taps = axis.taps_from(phases[a].first_tap);
        tap += round * taps_inside;
        taps_inside *= phases[a].taps;
    }
    int64_t channel = p.packing.depth.take(number), out = 8 * p.octets.take(number) + threadIdx.x % 2 * 4, group = number;
    if (group >= window.groups.value) return;
    source += group * window.weight_group_stride + channel * window.weight_channel_stride + out * window.weight_out_stride;
    int64_t target = p.packing.offset(window, group, phases) + (tap * p.packing.depth.value + channel) * p.packing.pitch + out;
    int count = channel < window.channels ? quad_count(window.outs - out) : 0;
    *(Quad*)(p.packed + target) = load_quad(window.weights + source, window.weight_out_stride, count);
}

// Which way neighbouring threads read the source. The last two load 16 bytes at a time: the planner has seen that every quad
// is whole and aligned, and for kPointQuads that its four points share their padding.
enum Reading { kPoints, kChannels, kChannelQuads, kPointQuads };

struct Product {
    const T* packed;
    Window window;
    Packing packing;
    Divisor column_blocks;
    int64_t reading;

    CONVDROP_METHOD bool reads(Reading way) const { return int(reading) == way; }
};

template <class Tile>
struct PointTable {
    struct alignas(16) Corner {
        uint32_t at[kAxes];
    } corners[Tile::kRows];
    int64_t sources[Tile::kRows], targets[Tile::kRows];
    int taps[kAxes];
    // These wait here for the end of the product, which needs the registers.
    int outs;         // from the tile's first column on
    int64_t channel;  // the target's, for that column

    CONVDROP_METHOD bool exists(int row) const { return corners[row].at[0] != kNowhere; }
};

// Each thread keeps to one quad of a panel's depth, so it follows a single tap and channel, for several points.
template <class Tile>
struct SourceLoader {
    static constexpr int kDepthQuads = Tile::kDepth / 4, kLanes = Tile::kBlock / kDepthQuads, kQuads = Tile::kRows / kLanes;
    const Product& p;
    const PointTable<Tile>& table;
    int line, lane, channel, tap[kAxes];
    const T* rows[kQuads];  // null in the padding
    Quad quads[kQuads];

    CONVDROP_METHOD SourceLoader(const Product& p, const PointTable<Tile>& table) : p(p), table(table), tap{0, 0, -1}, rows{} {
        bool along_channels = p.reads(kChannels) || p.reads(kChannelQuads);
        line = 4 * (along_channels ? threadIdx.x % kDepthQuads : threadIdx.x / kLanes);
        lane = along_channels ? threadIdx.x / kDepthQuads : threadIdx.x % kLanes;
        channel = int(p.packing.depth.value) + line;
    }

    // Quad i of a thread is four lines of one row, or under kPointQuads four rows of one line.
    CONVDROP_METHOD unsigned item(int i) const { return lane + i * kLanes; }
    CONVDROP_METHOD int row_of(int i) const { return p.reads(kPointQuads) ? 4 * item(i) % Tile::kRows : item(i); }
    CONVDROP_METHOD int line_of(int i) const { return p.reads(kPointQuads) ? 4 * item(i) / Tile::kRows : 0; }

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
        channel += Tile::kDepth;
    }

    CONVDROP_METHOD void store(typename Tile::LeftPanel& panel) const {
        UNROLLED_FOR (int i = 0; i < kQuads; ++i) {
            if (p.reads(kPointQuads)) panel[line + line_of(i)][row_of(i) / 4] = quads[i];
            else
                UNROLLED_FOR (int j = 0; j < 4; ++j) panel[line + j][item(i) / 4].at[item(i) % 4] = quads[i].at[j];
        }
    }
};

template <class Tile>
struct WeightLoader {
    static constexpr int kLanes = Tile::kColumns / 4, kLines = Tile::kBlock / kLanes, kQuads = Tile::kDepth / kLines;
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

    CONVDROP_METHOD void store(typename Tile::RightPanel& panel) const {
        UNROLLED_FOR (int i = 0; i < kQuads; ++i) panel[threadIdx.x / kLanes + i * kLines][threadIdx.x % kLanes] = quads[i];
    }
};

template <class Tile>
CONVDROP_INLINE void store_tile(Tile& tile, const Window& window, const PointTable<Tile>& table) {
    int64_t stride = window.target_channel_stride, channel = table.channel;
    int outs = table.outs;
    UNROLLED_FOR (int j = 0; j < 4 * Tile::kColumnQuads; ++j) {
        T bias = window.bias_of(channel + least(4 * Tile::column_quad(j / 4) + j % 4, outs - 1));
        UNROLLED_FOR (int i = 0; i < 4 * Tile::kRowQuads; ++i) tile.sums[i][j] = finish(tile.sums[i][j], bias);
    }
    UNROLLED_FOR (int quad = 0; quad < Tile::kRowQuads; ++quad) {
        int row = 4 * Tile::row_quad(quad);
        T* target = window.target + channel * stride;
        bool adjacent = true;
        UNROLLED_FOR (int i = 0; i < 4; ++i) adjacent &= table.exists(row + i) && table.targets[row + i] == table.targets[row] + i;
        if (adjacent && is_vector(target + table.targets[row], 1, 4) && stride % 4 == 0) {
            UNROLLED_FOR (int j = 0; j < 4 * Tile::kColumnQuads; ++j) {
                int column = 4 * Tile::column_quad(j / 4) + j % 4;
                if (column < outs) *(Quad*)(target + table.targets[row] + column * stride) = tile.down(quad, j);
            }
            continue;
        }
        UNROLLED_FOR (int i = 0; i < 4; ++i)
            UNROLLED_FOR (int j = 0; j < Tile::kColumnQuads; ++j) {
                int column = 4 * Tile::column_quad(j);
                if (table.exists(row + i))
                    store_quad(target + table.targets[row + i] + column * stride, stride, outs - column, tile.along(4 * quad + i, j));
            }
    }
}

// Blocks that read the same part of the source are neighbours: columns first, then groups, phases and rows.
template <class Tile>
CONVDROP_INLINE void tiled_product(int64_t block, const Product& p) {
    __shared__ PointTable<Tile> table;
    const Window& window = p.window;
    int first_out = int(p.column_blocks.take(block)) * Tile::kColumns;
    int64_t group = window.groups.take(block);
    Phase phases[kAxes];
    window.take_phases(block, phases);
    if (int row = threadIdx.x; row < Tile::kRows) {
        Point point = window.point(block * Tile::kRows + row, phases);
        table.corners[row] = {{point.exists ? uint32_t(point.at[0]) : kNowhere, uint32_t(point.at[1]), uint32_t(point.at[2])}};
        table.sources[row] = point.source + group * window.channels * window.source_channel_stride;
        table.targets[row] = point.target;
    }
    if (threadIdx.x == 0) {
        UNROLLED_FOR (int a = 0; a < kAxes; ++a) table.taps[a] = int(phases[a].taps);
        table.outs = int(window.outs) - first_out;
        table.channel = group * window.outs + first_out;
    }
    __syncthreads();

    int depth = table.taps[0] * table.taps[1] * table.taps[2] * int(p.packing.depth.value);
    const T* packed = p.packed + p.packing.offset(window, group, phases);
    Tile tile;
    tile.multiply(depth, SourceLoader<Tile>(p, table), WeightLoader<Tile>(packed, p.packing.pitch, first_out, depth));
    store_tile(tile, window, table);
}

#define CONVDROP_PRODUCT(name, ...)                                                         \
    CONVDROP_KERNEL(product_##name, Product, (Tile<__VA_ARGS__>::kBlock), kResidentTiles) { \
        tiled_product<Tile<__VA_ARGS__>>(first_block + blockIdx.x, p);                      \
    }
CONVDROP_TILES(CONVDROP_PRODUCT)

// For groups with so few outs that a tile would be nearly empty, and for coordinates past 32 bits.
// A thread makes four outs of one point, and a warp has neighbouring points, so it reads each weight once.
CONVDROP_KERNEL(product_direct, Product, kThreads, 2) {
    const Window& window = p.window;
    int64_t number = thread_number(first_block) / 32, out = 4 * p.column_blocks.take(number), group = window.groups.take(number);
    Phase phases[kAxes];
    window.take_phases(number, phases);
    Point point = window.point(number * 32 + threadIdx.x % 32, phases);
    if (!point.exists) return;

    const T* weights = p.packed + p.packing.offset(window, group, phases) + out;
    int64_t stride = window.source_channel_stride;
    point.source += uint64_t(group * window.channels * stride);
    Quad sums{};
    ROLLED_FOR (TapWalk<1> walk{window, phases}; walk.more(); walk.advance()) {
        bool inside = walk.inside(point, 0) && walk.inside(point, 1) && walk.inside(point, 2);
        const T* source = window.source + (inside ? int64_t(walk.offset(point)) : 0);
        ROLLED_FOR (int64_t left = window.channels; left > 0; left -= 4, source += 4 * stride) {
            Quad values = load_quad(source, stride, inside ? quad_count(left) : 0);
            UNROLLED_FOR (int c = 0; c < 4; ++c, weights += p.packing.pitch) {
                Quad factors = *(const Quad*)weights;
                UNROLLED_FOR (int o = 0; o < 4; ++o) sums.at[o] = fused(values.at[c], factors.at[o], sums.at[o]);
            }
        }
    }
    int count = quad_count(window.outs - out);
    int64_t channel = group * window.outs + out;
    UNROLLED_FOR (int o = 0; o < 4; ++o)
        if (o < count) sums.at[o] = finish(sums.at[o], window.bias_of(channel + o));
    store_quad(window.target + point.target + channel * window.target_channel_stride, window.target_channel_stride, count, sums);
}

}  // namespace convdrop

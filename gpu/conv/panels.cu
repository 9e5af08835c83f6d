// Packs the weights for igemm.cu and direct.cu, and holds the parameters that those two share.
#pragma once
#include "conv/window.cu"

namespace convdrop {

// Packed weights are [group][tap][channel][out], with each phase's taps together. Zeros fill the channels up to a multiple
// of 4, so that a quad of the reduction has one tap, and the out channels to a multiple of 8, so that lines are whole 32-byte sectors.
struct WeightPacking {
    int64_t taps, pitch;
    Divisor depth;  // padded channels

    CONVDROP_METHOD int64_t offset(const GatherWindow& window, int64_t group, const StridePhase (&phases)[kAxes]) const {
        int64_t tap = 0, taps_outside = 1;
        UNROLLED_FOR (int a = 0; a < kAxes; ++a) {
            tap = tap * window.axes[a].kernel.value + taps_outside * window.axes[a].taps_before(phases[a].first_tap);
            taps_outside *= phases[a].taps;
        }
        return (group * taps + tap) * depth.value * pitch;
    }
};

struct PackParameters {
    T* packed;
    GatherWindow window;
    WeightPacking packing;
    Divisor octets;
};

// Pairs of threads write a sector, and neighbouring pairs read neighbouring taps and channels.
// Requires: `packed` is aligned to a quad, `depth` is a multiple of 4, and `pitch` is 8 * octets.
CONVDROP_KERNEL(pack_weights, PackParameters, kThreads) {
    const GatherWindow& window = p.window;
    int64_t number = thread_number(first_block) / 2, source = 0, tap = 0, taps_inside = 1;
    StridePhase phases[kAxes];
    UNROLLED_FOR (int a = kAxes - 1; a >= 0; --a) {
        const GatherAxis& axis = window.axes[a];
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
    int count = channel < window.channels ? quad_count(window.out_channels - out) : 0;
    *(Quad*)(p.packed + target) = load_quad(window.weights + source, window.weight_out_stride, count);
}

// Which way neighbouring threads read the source. The last two load 16 bytes at a time: the planner has seen that every quad
// is whole and aligned, and for kPointQuads that its four points share their padding.
enum LoadOrder { kPoints, kChannels, kChannelQuads, kPointQuads };

struct ProductParameters {
    const T* packed;
    GatherWindow window;
    WeightPacking packing;
    Divisor column_blocks;
    int64_t load_order;

    CONVDROP_METHOD bool reads(LoadOrder order) const { return int(load_order) == order; }
};

}  // namespace convdrop

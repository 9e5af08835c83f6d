// The product of igemm.h, for a reduction so short that one operand's vectors stay in registers for all of it.
// A tile would spend as long starting and storing as it does multiplying.
//
// Preconditions: those of igemm.h, and mask registers. multiply_if_short checks the others.
#pragma once
#include "conv/igemm.h"

namespace convdrop {
namespace {

constexpr int kShortDepth = kVectorBytes == 64 ? 12 : 0;

// The runs, one step at a time.
struct Steps {
    int64_t window[kShortDepth + 1], panel[kShortDepth + 1], masks[kShortDepth + 1];
};

// Holds two vectors for each step, and makes two lines of results at a time. An odd last one is made twice.
template <class T, int Depth>
struct ShortReduction {
    using V = Vector<T>;
    V held[Depth][2];

    template <class Element>
    ALWAYS_INLINE void multiply(V (&sum)[2][2], Element element) const {
        UNROLLED_FOR (int step = 0; step < Depth; ++step)
            UNROLLED_FOR (int line = 0; line < 2; ++line) {
                const V value = fetch<T, true>(element(line, step));
                UNROLLED_FOR (int j = 0; j < 2; ++j) sum[line][j] = fma(held[step][j], value, sum[line][j]);
            }
    }

    // Panels two vectors wide are held, and a line is a point.
    static void over_points(const Product& job, const Steps& steps) {
        if (job.repeats <= 8) return over_stretch(job, steps, 1);
        // Long lines lie too far apart for L1. A stretch of them is finished while the next is prefetched into L2.
        constexpr int64_t kStretch = 64;
        Product part = job;
        for (int64_t first = 0; first < job.point_count; first += kStretch) {
            part.points = job.points + first, part.point_count = smaller(kStretch, job.point_count - first);
            over_stretch(part, steps, kStretch);
        }
    }

    static __attribute__((noinline)) void over_stretch(const Product& given, const Steps& listed, int64_t lines_ahead) {
        const Product job = given;
        const Steps steps = listed;
        const int64_t ahead = lines_ahead * job.repeats * job.next_out;
        ShortReduction self;
        for (int64_t repeat = 0; repeat < job.repeats; ++repeat) {
            const char *panel = job.panel + repeat * job.next_panel, *window = job.window + repeat * job.next_window;
            V bias[2];
            UNROLLED_FOR (int j = 0; j < 2; ++j) {
                UNROLLED_FOR (int step = 0; step < Depth; ++step)
                    self.held[step][j] = load<V>(panel + steps.panel[step] + j * sizeof(V));
                bias[j] = load<V>(panel + j * sizeof(V));
            }
            for (int64_t first = 0; first < job.point_count; first += 2) {
                const Point points[2] = {job.points[first], job.points[smaller(first + 1, job.point_count - 1)]};
                V sum[2][2] = {};
                self.multiply(sum,
                              [&](int line, int step) ALWAYS_INLINE { return window + (points[line].window + steps.window[step]); });
                UNROLLED_FOR (int line = 0; line < 2; ++line)
                    UNROLLED_FOR (int j = 0; j < 2; ++j) {
                        const int64_t to = repeat * job.next_out + points[line].out + j * job.out_step;
                        if (lines_ahead == 1) prefetch_line<3>(job.out, to + ahead);
                        else prefetch_line<2>(job.out, to + ahead);
                        store(job.out + to, with_bias(sum[line][j], bias[j]));
                    }
            }
        }
    }

    // Two points are held, and a line is a panel of one column: its bias, then every step.
    static void over_panels(const Product& given, const Steps& steps) {
        static constexpr LaneMask kAllLanes = 0xFFFF;
        const Product job = given;
        const bool masked = job.lanes == kMaskedLanes;
        const LaneMask* masks = masked ? job.masks : &kAllLanes;
        const int64_t varies = masked ? -1 : 0;
        ShortReduction self;
        for (int64_t first = 0; first < job.point_count; first += 2) {
            int64_t out[2];
            LaneMask mask[2];
            UNROLLED_FOR (int j = 0; j < 2; ++j) {
                const int64_t point = smaller(first + j, job.point_count - 1);
                out[j] = job.points[point].out, mask[j] = masks[point & varies];
                UNROLLED_FOR (int step = 0; step < Depth; ++step) {
                    const char* at = job.window + (job.points[point].window + steps.window[step]);
                    self.held[step][j] = load_masked<V>(at, masks[(steps.masks[step] + point) & varies]);
                }
            }
            for (int64_t repeat = 0; repeat < job.repeats; repeat += 2) {
                const int64_t lines[2] = {repeat, smaller(repeat + 1, job.repeats - 1)};
                const char* panels[2] = {job.panel + lines[0] * job.next_panel, job.panel + lines[1] * job.next_panel};
                V sum[2][2] = {};
                self.multiply(sum, [&](int line, int step) ALWAYS_INLINE { return panels[line] + (1 + step) * sizeof(T); });
                UNROLLED_FOR (int line = 0; line < 2; ++line) {
                    const V bias = fetch<T, true>(panels[line]);
                    char* row = job.out + lines[line] * job.next_out;
                    UNROLLED_FOR (int j = 0; j < 2; ++j) {
                        prefetch_line(row, out[j] + 4 * sizeof(V));
                        store_masked(row + out[j], mask[j], with_bias(sum[line][j], bias));
                    }
                }
            }
        }
    }

    static void run(const Product& job, const Steps& steps) { (job.lanes == kChannelLanes ? over_points : over_panels)(job, steps); }
};

// False if the product is not of a form that ShortReduction takes.
template <class T, int... Index>
bool multiply_if_short(const Product& job, std::integer_sequence<int, Index...>) {
    const bool over_points = job.lanes == kChannelLanes;
    if (job.lanes == kGroupLanes || job.resume || !job.biased || job.width != 1 + over_points) return false;
    if (!over_points && (job.next_window || job.repeats < 2)) return false;
    Steps steps;
    int depth = 0;
    for (const Run *run = job.runs, *end = run + job.run_count; run != end; ++run)
        for (int64_t step = 0; step < run->count; ++step, ++depth) {
            steps.window[depth] = run->window + step * job.window_step;
            steps.panel[depth] = run->panel + step * job.panel_step;
            steps.masks[depth] = run->masks;
            if (depth == kShortDepth || (!over_points && steps.panel[depth] != (1 + depth) * int64_t(sizeof(T)))) return false;
        }
    static constexpr void (*kByDepth[])(const Product&, const Steps&) = {nullptr, ShortReduction<T, Index + 1>::run...};
    if (depth) kByDepth[depth](job, steps);
    return depth;
}

}  // namespace
}  // namespace convdrop

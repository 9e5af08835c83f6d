// The product of igemm.h, for a reduction so short that one operand's vectors stay in registers for all of it.
// A tile would spend as long starting and storing as it does multiplying.
#pragma once
#include "conv/igemm.h"

namespace convdrop {
namespace {

constexpr int kShallowDepth = kVectorBytes == 64 ? 12 : 0;

// The runs, one step at a time.
struct Steps {
    int64_t window[kShallowDepth + 1], panel[kShallowDepth + 1], masks[kShallowDepth + 1];
};

// Holds two vectors for each step, and makes two lines of results at a time. An odd last one is made twice.
template <class T, int Depth>
struct Shallow {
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
        if (job.repeats <= 8) return over_stretch<3>(job, steps, 1);
        // Long lines lie too far apart for the first cache. A stretch of them is finished while the next is fetched to the second.
        constexpr int64_t kStretch = 64;
        Product part = job;
        for (int64_t first = 0; first < job.point_count; first += kStretch) {
            part.points = job.points + first, part.point_count = smaller(kStretch, job.point_count - first);
            over_stretch<2>(part, steps, kStretch);
        }
    }

    template <int Locality>
    static void over_stretch(const Product& given, const Steps& listed, int64_t lines_ahead) {
        const Product job = given;
        const Steps steps = listed;
        Shallow self;
        for (int64_t repeat = 0; repeat < job.repeats; ++repeat) {
            const char *panel = job.panel + repeat * job.next_panel, *window = job.window + repeat * job.next_window;
            V bias[2];
            UNROLLED_FOR (int j = 0; j < 2; ++j) {
                UNROLLED_FOR (int step = 0; step < Depth; ++step)
                    self.held[step][j] = load<V>(panel + steps.panel[step] + j * sizeof(V));
                bias[j] = load<V>(panel + j * sizeof(V)) + V{};
            }
            for (int64_t first = 0; first < job.point_count; first += 2) {
                const Point points[2] = {job.points[first], job.points[smaller(first + 1, job.point_count - 1)]};
                V sum[2][2] = {};
                self.multiply(sum,
                              [&](int line, int step) ALWAYS_INLINE { return window + (points[line].window + steps.window[step]); });
                UNROLLED_FOR (int line = 0; line < 2; ++line)
                    UNROLLED_FOR (int j = 0; j < 2; ++j) {
                        const int64_t to = repeat * job.next_out + points[line].out + j * job.out_step;
                        prefetch_line<Locality>(job.out, to + lines_ahead * job.repeats * job.next_out);
                        store(job.out + to, sum[line][j] + bias[j]);
                    }
            }
        }
    }

    // Two points are held, and a line is a panel of one column: its bias, then every step.
    template <bool Masked>
    static void over_panels(const Product& given, const Steps& steps) {
        const Product job = given;
        Shallow self;
        for (int64_t first = 0; first < job.point_count; first += 2) {
            int64_t out[2];
            LaneMask mask[2];
            UNROLLED_FOR (int j = 0; j < 2; ++j) {
                const int64_t point = smaller(first + j, job.point_count - 1);
                out[j] = job.points[point].out, mask[j] = Masked ? job.masks[point] : 0xFFFF;
                UNROLLED_FOR (int step = 0; step < Depth; ++step) {
                    const char* at = job.window + (job.points[point].window + steps.window[step]);
                    self.held[step][j] = Masked ? load_masked<V>(at, job.masks[steps.masks[step] + point]) : load<V>(at);
                }
            }
            for (int64_t repeat = 0; repeat < job.repeats; repeat += 2) {
                const int64_t lines[2] = {repeat, smaller(repeat + 1, job.repeats - 1)};
                const char* panels[2] = {job.panel + lines[0] * job.next_panel, job.panel + lines[1] * job.next_panel};
                V sum[2][2] = {};
                self.multiply(sum, [&](int line, int step) ALWAYS_INLINE { return panels[line] + (1 + step) * sizeof(T); });
                UNROLLED_FOR (int line = 0; line < 2; ++line) {
                    const V bias = fetch<T, true>(panels[line]) + V{};
                    char* row = job.out + lines[line] * job.next_out;
                    UNROLLED_FOR (int j = 0; j < 2; ++j) {
                        prefetch_line(row, out[j] + 4 * sizeof(V));
                        store_masked(row + out[j], mask[j], sum[line][j] + bias);
                    }
                }
            }
        }
    }

    static void run(const Product& job, const Steps& steps) {
        (job.lanes == kChannelLanes ? over_points : job.lanes == kMaskedLanes ? over_panels<true> : over_panels<false>)(job, steps);
    }
};

// False if the product is not of a form that Shallow takes.
template <class T, int... Index>
bool multiply_if_shallow(const Product& job, std::integer_sequence<int, Index...>) {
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
            if (depth == kShallowDepth || (!over_points && steps.panel[depth] != (1 + depth) * int64_t(sizeof(T)))) return false;
        }
    static constexpr void (*kByDepth[])(const Product&, const Steps&) = {nullptr, Shallow<T, Index + 1>::run...};
    if (depth) kByDepth[depth](job, steps);
    return depth;
}

}  // namespace
}  // namespace convdrop

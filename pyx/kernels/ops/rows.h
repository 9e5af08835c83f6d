// include/moments.h on strided memory. An ordinary row costs a few loads, so one copy serves every instruction set.
#pragma once
#include <string.h>

#include "moments.h"

namespace convdrop {

constexpr int kMaxRowLoops = 33, kProbes = 8;

// How the elements of each row lie from its first: nested loops, innermost first, in bytes.
struct Rows {
    int itemsize, depth, probe_count;
    int64_t count, size[kMaxRowLoops], stride[kMaxRowLoops];
    int64_t probes[kProbes];  // a few elements, spread evenly
};

// One element for each row of a strip.
struct PerRow {
    char* first;
    int64_t step;
};

// Completes `rows` from its loops.
static inline void place_probes(Rows* rows) {
    if (!rows->depth) rows->depth = 1, rows->size[0] = 1, rows->stride[0] = 0;
    rows->count = 1;
    for (int level = 0; level < rows->depth; ++level) rows->count *= rows->size[level];
    rows->probe_count = int(lesser<int64_t>(rows->count, kProbes));
    for (int probe = 0; probe < rows->probe_count; ++probe) {
        int64_t position = (rows->count - 1) * probe / larger(rows->probe_count - 1, 1), offset = 0;
        for (int level = 0; level < rows->depth; position /= rows->size[level++])
            offset += position % rows->size[level] * rows->stride[level];
        rows->probes[probe] = offset;
    }
}

namespace {

template <class T>
struct StridedRow {
    typedef T Vector __attribute__((vector_size(16)));
    static constexpr int kLanes = sizeof(Vector) / sizeof(T), kVectors = 4, kBlock = 16 * kVectors * kLanes;

    const Rows& rows;
    const char* first;
    int64_t count;

    template <class V = T>
    static V read(const char* from) {
        V value;
        memcpy(&value, from, sizeof value);
        return value;
    }

    static void write(char* to, T value) { memcpy(to, &value, sizeof value); }

    // Visits the start of each run of the innermost loop, for as long as `visit` returns true.
    template <class Visit>
    void each_run(Visit visit) const {
        int64_t index[kMaxRowLoops], offset = 0;
        for (int level = 1; level < rows.depth; ++level) index[level] = 0;
        while (visit(first + offset)) {
            int level = 1;
            for (; level < rows.depth && ++index[level] == rows.size[level]; index[level++] = 0)
                offset -= (rows.size[level] - 1) * rows.stride[level];
            if (level == rows.depth) return;
            offset += rows.stride[level];
        }
    }

    // `length` is a whole number of kVectors vectors.
    static Bounds<T> widened_by_block(Bounds<T> bounds, const char* from, int64_t length) {
        Vector least[kVectors], greatest[kVectors];
        for (int v = 0; v < kVectors; ++v) least[v] = bounds.least - Vector{}, greatest[v] = bounds.greatest - Vector{};
        for (const char* end = from + length * sizeof(T); from < end;) {
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v, from += sizeof(Vector)) {
                const Vector values = read<Vector>(from);
                least[v] = values < least[v] ? values : least[v];
                greatest[v] = values > greatest[v] ? values : greatest[v];
            }
        }
        for (int v = 1; v < kVectors; ++v) {
            least[0] = least[v] < least[0] ? least[v] : least[0];
            greatest[0] = greatest[v] > greatest[0] ? greatest[v] : greatest[0];
        }
        for (int lane = 0; lane < kLanes; ++lane) bounds = widened<T>(bounds, least[0][lane], greatest[0][lane]);
        return bounds;
    }

    __attribute__((noinline)) Bounds<T> bounds(T enough) const {
        const int64_t length = rows.size[0], stride = rows.stride[0];
        const int64_t in_vectors = stride == sizeof(T) ? length - length % (kVectors * kLanes) : 0;
        Bounds<T> found;
        each_run([&](const char* run) {
            for (int64_t i = 0; i < in_vectors && !holds(found, enough); i += kBlock)
                found = widened_by_block(found, run + i * stride, lesser<int64_t>(kBlock, in_vectors - i));
            for (int64_t i = in_vectors; i < length && !holds(found, enough); ++i)
                found = widened(found, read(run + i * stride), read(run + i * stride));
            return !holds(found, enough);
        });
        return found;
    }

    template <class Term>
    __attribute__((noinline)) T sum(Term term) const {
        T lanes[kSumLanes] = {}, pending[64];
        int64_t done = 0, chunks = 0;
        each_run([&](const char* run) {
            for (int64_t i = 0; i < rows.size[0]; ++i) {
                lanes[done++ % kSumLanes] += term(read(run + i * rows.stride[0]));
                if (done % kSumChunk && done < count) continue;
                merge_in(pending, chunks++, fold_lanes(lanes));
                memset(lanes, 0, sizeof lanes);
            }
            return true;
        });
        return merged(pending, chunks);
    }

    // One element of each of kLanes rows.
    template <bool Dense>
    static Vector across(const char* first, int64_t step) {
        if constexpr (Dense) return read<Vector>(first);
        else if constexpr (kLanes == 2) return Vector{read(first), read(first + step)};
        else return Vector{read(first), read(first + step), read(first + 2 * step), read(first + 3 * step)};
    }

    // Takes whole vectors of rows, and returns how many rows that is. Nearly every mean lies between two probes.
    template <bool Dense>
    static int64_t take_vectors_of_means(const Rows& rows, char* totals, PerRow x, int64_t width) {
        const T count = count_as<T>(rows.count);
        const int probes = rows.probe_count;
        int64_t at = 0;
        for (; at + kLanes <= width; at += kLanes) {
            const char* first = x.first + at * x.step;
            const Vector means = read<Vector>(totals + at * sizeof(T)) / count;
            decltype(means < means) below = {}, above = {};
            for (int probe = 0; probe < probes; ++probe) {
                const Vector values = across<Dense>(first + rows.probes[probe], x.step);
                below |= values <= means, above |= values >= means;
            }
            const auto settled = below & above & (means - means == 0);
            memcpy(totals + at * sizeof(T), &means, sizeof means);
            uint64_t halves[2];
            memcpy(halves, &settled, sizeof halves);
            if (!~(halves[0] & halves[1])) continue;
            for (int lane = 0; lane < kLanes; ++lane)
                if (!settled[lane]) write(totals + (at + lane) * sizeof(T), scanned_mean(rows, first + lane * x.step, means[lane]));
        }
        return at;
    }

    static void take_means(const Rows& rows, char* totals, PerRow x, int64_t width) {
        int64_t at = (x.step == sizeof(T) ? take_vectors_of_means<true> : take_vectors_of_means<false>)(rows, totals, x, width);
        for (; at < width; ++at) {
            const char* first = x.first + at * x.step;
            const T mean = read(totals + at * sizeof(T)) / count_as<T>(rows.count);
            bool below = false, above = false;
            for (int probe = 0; probe < rows.probe_count; ++probe) {
                const T value = read(first + rows.probes[probe]);
                below |= value <= mean, above |= value >= mean;
            }
            write(totals + at * sizeof(T), below && above && is_finite(mean) ? mean : scanned_mean(rows, first, mean));
        }
    }

    __attribute__((noinline)) static T scanned_mean(const Rows& rows, const char* first, T plain) {
        return mean_of(StridedRow{rows, first, rows.count}, plain);
    }

    template <Rescaling Kind>
    static void rescale(const Rows& rows, const PerRow* strips, int64_t width) {
        const PerRow scale = strips[0], x = strips[1], center = strips[2], squares = strips[3];
        const T number = read(strips[4].first), count = count_as<T>(rows.count);
        for (int64_t at = 0; at < width; ++at) {
            const StridedRow row{rows, x.first + at * x.step, rows.count};
            char* const sum = squares.first + at * squares.step;
            Rescaled<T> found{1, 0};
            if constexpr (Kind == kRescalePowers) {
                if (!powers_surely_fit(read(sum), number, count)) found.scale = scale_for_powers(row, number);
            } else if (!squares_fit(Kind, read(sum), number, count)) {
                found = rescaled_squares(row, read(center.first + at * center.step), read(sum), number);
                write(sum, found.squares);
            }
            write(scale.first + at * scale.step, found.scale);
        }
    }

    static void rescale_as(const Rows& rows, Rescaling kind, const PerRow* strips, int64_t width) {
        if (kind == kRescaleSquares) rescale<kRescaleSquares>(rows, strips, width);
        else if (kind == kRescaleCubes) rescale<kRescaleCubes>(rows, strips, width);
        else rescale<kRescalePowers>(rows, strips, width);
    }
};

}  // namespace

// Turns the dense `totals` of `width` rows into their means.
static inline void take_means(const Rows* rows, char* totals, PerRow x, int64_t width) {
    (rows->itemsize == 4 ? StridedRow<float>::take_means : StridedRow<double>::take_means)(*rows, totals, x, width);
}

// `strips` are the result and the operands of the term in `Backend.sum`: the scale, x, the center, the sum of squares, and one
// number for all rows, which is eps or the power. The sum of a row that gets a scale is overwritten, except for kRescalePowers.
static inline void rescale_rows(const Rows* rows, Rescaling kind, const PerRow* strips, int64_t width) {
    (rows->itemsize == 4 ? StridedRow<float>::rescale_as : StridedRow<double>::rescale_as)(*rows, kind, strips, width);
}

}  // namespace convdrop

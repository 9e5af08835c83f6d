// Batch, group and instance norm of dense planes, a few rows at a time, so that all passes but the first find them in the cache.
// Each has the operators of _ops/normalize.py, in the same order. A step is taken for all the strip's rows before the next, so
// that their divisions and roots overlap.
//
// Preconditions: the result lies apart from every operand, because a run's last vector overlaps the one before and is read again.
#pragma once
#include "elementwise.h"
#include "ops/normalize_kernels.h"
#include "ops/sum_lanes.h"

namespace convdrop {
namespace {

// `fused`, where X is T or a vector, and `b` and `c` may be single numbers.
template <class X, class B, class C>
CONVDROP_INLINE X multiply_add(X a, B b, C c) {
    if constexpr (std::is_floating_point_v<X>) return fused(a, b, c);
    else return X(fma(a, b - X{}, c - X{}));
}

template <class T, class X>
CONVDROP_INLINE X element(X, const char* run, int64_t i) {
    return load<X>(run + i * sizeof(T));
}

// Calls `visit(i, place)` for each vector of a run, and `ahead(i)` for each cache line. A ragged end is a last vector that overlaps
// the one before, and its `place` is where it would start if it did not.
template <class T, class Visit, class Ahead>
CONVDROP_INLINE void each_vector(int64_t length, Visit visit, Ahead ahead) {
    constexpr int kLine = kVectorBytes ? 64 / sizeof(T) : 1;
    int64_t i = 0;
    for (; i + kLine <= length; i += kLine) {
        if constexpr (kVectorBytes != 0) ahead(i);
        UNROLLED_FOR (int at = 0; at < kLine; at += kLanes<T>) visit(i + at, i + at);
    }
    _Pragma("GCC unroll 1") for (; i < length; i += kLanes<T>) visit(smaller(i, length - kLanes<T>), i);
}

template <class T>
struct Strip {
    using V = Vector<T>;
    const Normalization& job;
    const RowStrip strip;
    const int64_t runs = job.runs, length = job.length;
    const T count = count_as<T>(runs * length), eps = T(job.eps);

    ALWAYS_INLINE char* at(Role role, int64_t row, int64_t run = 0) const {
        const Runs& operand = job.operands[role];
        return operand.data + (strip.sample * operand.sample + (strip.first + row) * operand.row + run * operand.run);
    }
    ALWAYS_INLINE bool has(Role role) const { return job.operands[role].data; }
    ALWAYS_INLINE int64_t lead(Role role) const { return strip.ahead * job.operands[role].row; }
    ALWAYS_INLINE T read(Role role, int64_t row, int64_t run = 0) const { return load<T>(at(role, row, run)); }
    ALWAYS_INLINE void write(Role role, int64_t row, int64_t run, T value) const {
        if (has(role)) store(at(role, row, run), value);
    }
    ALWAYS_INLINE T weighted(T inverse, int64_t row, int64_t run = 0) const {
        return has(kWeight) ? inverse * read(kWeight, row, run) : inverse;
    }
    ALWAYS_INLINE T inverse_deviation(T squares, T rescale) const {
        return Operator_inverse_deviation<T>::value(squares, count, eps, rescale);
    }

    // `term(x)` of each element of a row.
    template <class Term>
    ALWAYS_INLINE T sum(int64_t row, Term term) const {
        const char* const first = at(kInput, row);
        const int64_t apart = job.operands[kInput].run;
        const auto terms_of = [=](int64_t run) ALWAYS_INLINE {
            return [=](auto lane, int64_t i)
                       ALWAYS_INLINE { return Several<decltype(lane), 1>{term(element<T>(lane, first + run * apart, i))}; };
        };
        return sum_runs<T, 1>(runs, length, terms_of).of[0];
    }

    __attribute__((noinline)) void measure(T* mean, T* squares, T* rescale) const {
        const PerRow x = {at(kInput, 0), job.operands[kInput].row};
        const auto dense = [](const T* values) { return PerRow{reinterpret_cast<char*>(const_cast<T*>(values)), sizeof(T)}; };
        for (int64_t row = 0; row < strip.count; ++row) mean[row] = sum(row, [](auto x) ALWAYS_INLINE { return x; });
        StridedRow<T>::take_means(job.rows, dense(mean).first, x, strip.count);
        for (int64_t row = 0; row < strip.count; ++row)
            squares[row] = sum(row, [center = mean[row]](auto x) ALWAYS_INLINE { return (x - center) * (x - center); });
        const PerRow strips[] = {dense(rescale), x, dense(mean), dense(squares), dense(&eps)};
        StridedRow<T>::template rescale<kRescaleCubes>(job.rows, strips, strip.count);
    }

    ALWAYS_INLINE void normalize_run(int64_t row, int64_t run, T mean, T scale) const {
        char* const out = at(kOut, row, run);
        const char* const x = at(kInput, row, run);
        const T shift = has(kBias) ? read(kBias, row, run) : 0;
        // Reading the next strip during these writes keeps the memory busy both ways.
        each_vector<T>(
            length,
            [=](int64_t i, int64_t)
                ALWAYS_INLINE { store(out + i * sizeof(T), multiply_add(element<T>(V{}, x, i) - mean, scale, shift)); },
            [=, lead = lead(kInput)](int64_t i) ALWAYS_INLINE { prefetch_line<2>(x, i * sizeof(T) + lead); });
    }

    // The sums of the cotangent and of its `centered_product` over some runs of a row. With Scales, it also writes the cotangent
    // times `scale`.
    template <bool Scales>
    ALWAYS_INLINE Several<T, 2> gradient_sums(int64_t row, int64_t run, int64_t taken, T mean, T rescale, T scale = 0) const {
        const Runs out = {Scales ? at(kOut, row, run) : nullptr, 0, 0, job.operands[kOut].run};
        const Runs c = {at(kCotangent, row, run), 0, 0, job.operands[kCotangent].run};
        const Runs x = {at(kInput, row, run), 0, 0, job.operands[kInput].run};
        return sum_runs<T, 2>(taken, length, [=](int64_t j) ALWAYS_INLINE {
            return [=](auto lane, int64_t i) ALWAYS_INLINE {
                const auto cotangent = element<T>(lane, c.data + j * c.run, i), value = element<T>(lane, x.data + j * x.run, i);
                if constexpr (Scales) store(out.data + j * out.run + i * sizeof(T), cotangent * scale);
                return Several<decltype(lane), 2>{cotangent, cotangent * (value * rescale - mean * rescale)};
            };
        });
    }

    // From the sums of the cotangent and of its `centered_product`, each times the scale: the operands of `normalize_backward`.
    struct Correction {
        T shift, slope;
    };
    ALWAYS_INLINE Correction correction(Several<T, 2> totals, T inverse, T rescale) const {
        return {totals.of[0] / -count * rescale, totals.of[1] / -count * rescale * (inverse * inverse)};
    }

    // For a run's gradient: prefetches the next strip's cotangent, input and result.
    ALWAYS_INLINE auto prefetcher(const char* out, const char* c, const char* x) const {
        return [=, of_out = lead(kOut), of_c = lead(kCotangent), of_x = lead(kInput)](int64_t i) ALWAYS_INLINE {
            prefetch_line<2>(c, i * sizeof(T) + of_c), prefetch_line<2>(x, i * sizeof(T) + of_x);
            if (out) prefetch_line<2>(out, i * sizeof(T) + of_out);
        };
    }
};

template <class T>
void standardize(const Normalization* job, RowStrip rows) {
    const Strip<T> strip{*job, rows};
    T mean[kMostRows], squares[kMostRows], rescale[kMostRows], inverse[kMostRows];
    strip.measure(mean, squares, rescale);
    for (int64_t row = 0; row < rows.count; ++row) {
        strip.write(kMean, row, 0, mean[row]), strip.write(kSquares, row, 0, squares[row]), strip.write(kRescale, row, 0, rescale[row]);
        inverse[row] = strip.inverse_deviation(squares[row], rescale[row]);
    }
    for (int64_t row = 0; row < rows.count; ++row)
        for (int64_t run = 0; run < strip.runs; ++run)
            strip.normalize_run(row, run, mean[row], strip.weighted(inverse[row], row, run) * rescale[row]);
}

template <class T>
void normalize(const Normalization* job, RowStrip rows) {
    const Strip<T> strip{*job, rows};
    T scale[kMostRows];
    for (int64_t row = 0; row < rows.count; ++row)
        scale[row] = strip.weighted(Operator_rsqrt<T>::value(strip.read(kSquares, row) + strip.eps), row);
    for (int64_t run = 0; run < strip.runs; ++run)
        for (int64_t row = 0; row < rows.count; ++row) strip.normalize_run(row, run, strip.read(kMean, row), scale[row]);
}

template <class T>
void normalize_backward(const Normalization* job, RowStrip rows) {
    const Strip<T> strip{*job, rows};
    for (int64_t row = 0; row < rows.count; ++row) {
        const T mean = strip.read(kMean, row);
        const auto totals = strip.has(kOut) ? strip.template gradient_sums<true>(row, 0, strip.runs, mean, 1, strip.read(kScale, row))
                                            : strip.template gradient_sums<false>(row, 0, strip.runs, mean, 1);
        strip.write(kByBias, row, 0, totals.of[0]), strip.write(kByWeight, row, 0, totals.of[1]);
    }
}

template <class T>
void standardize_backward(const Normalization* job, RowStrip rows) {
    const Strip<T> strip{*job, rows};
    const int64_t parts = job->by_run ? strip.runs : 1;
    T inverse[kMostRows];
    typename Strip<T>::Correction corrections[kMostRows];
    for (int64_t row = 0; row < rows.count; ++row)
        inverse[row] = strip.inverse_deviation(strip.read(kSquares, row), strip.read(kRescale, row));
    for (int64_t row = 0; row < rows.count; ++row) {
        const T mean = strip.read(kMean, row), rescale = strip.read(kRescale, row);
        T lanes[2][kSumLanes];
        Several<T, 2> totals = {};
        if (job->by_run) __builtin_memset(lanes, 0, sizeof lanes);
        for (int64_t part = 0; part < parts; ++part) {
            totals = strip.template gradient_sums<false>(row, part, job->by_run ? 1 : strip.runs, mean, rescale);
            strip.write(kByBias, row, part, totals.of[0]), strip.write(kByWeight, row, part, totals.of[1] * inverse[row]);
            for (int k = 0; k < 2; ++k) {
                totals.of[k] *= strip.weighted(inverse[row], row, part);
                if (job->by_run) lanes[k][part % kSumLanes] += totals.of[k];
            }
        }
        if (job->by_run) totals = {fold_lanes(lanes[0]), fold_lanes(lanes[1])};
        corrections[row] = strip.correction(totals, inverse[row], rescale);
    }
    for (int64_t row = 0; row < rows.count && strip.has(kOut); ++row)
        for (int64_t run = 0; run < strip.runs; ++run) {
            char* const out = strip.at(kOut, row, run);
            const char *const c = strip.at(kCotangent, row, run), *const x = strip.at(kInput, row, run);
            const T mean = strip.read(kMean, row), rescale = strip.read(kRescale, row);
            const T scale = strip.weighted(inverse[row], row, run) * rescale, slope = corrections[row].slope,
                    shift = corrections[row].shift;
            const auto visit = [=](int64_t i, int64_t) ALWAYS_INLINE {
                const Vector<T> lane = {}, rest = multiply_add((element<T>(lane, x, i) - mean) * rescale, slope, shift);
                store(out + i * sizeof(T), multiply_add(element<T>(lane, c, i), scale, rest));
            };
            each_vector<T>(strip.length, visit, strip.prefetcher(out, c, x));
        }
}

}  // namespace
}  // namespace convdrop

// The lanes of a sum in registers, for terms that come in dense runs of any length.
#pragma once
#include "isa/vector.h"
#include "moments.h"

namespace convdrop {
namespace {

// The terms, or the totals, of sums that are taken in one pass.
template <class X, int Count>
struct Several {
    X of[Count];
};

template <class T>
struct NoneThenAll {
    Bits<T> flags[2 * kSumLanes] = {};
    constexpr NoneThenAll() {
        for (int i = kSumLanes; i < 2 * kSumLanes; ++i) flags[i] = ~Bits<T>(0);
    }
};

// The lanes are rotated after each run, so that the next term belongs to the first. Folding them adds the same pairs
// however far they have been rotated.
template <class T>
struct SumLanes {
    using V = Vector<T>;
    static constexpr int kVectors = kSumLanes / kLanes<T>;
    static constexpr NoneThenAll<T> kNoneThenAll = {};
    V sums[kVectors];

    ALWAYS_INLINE void read(const char* lanes) {
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[v] = load<V>(lanes + v * sizeof(V));
    }

    ALWAYS_INLINE void write(char* lanes) const {
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) store(lanes + v * sizeof(V), sums[v]);
    }

    // Lane `by` becomes the first.
    template <int Step = 1>
    ALWAYS_INLINE void rotate(int64_t by) {
        if (by & Step) {
            V before[kVectors];
            UNROLLED_FOR (int v = 0; v < kVectors; ++v) before[v] = sums[v];
            UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
                if constexpr (Step < kLanes<T>) sums[v] = shuffle<Shift<Step>>(before[v], before[(v + 1) % kVectors]);
                else sums[v] = before[(v + Step / kLanes<T>) % kVectors];
            }
        }
        if constexpr (2 * Step < kSumLanes) rotate<2 * Step>(by);
    }

    // Vector `v` of a block of which only the last `count` terms are new. The others become +0, which changes no lane.
    ALWAYS_INLINE void add_last(int v, V terms, int64_t count) {
        using Flags = Vector<Bits<T>>;
        const Flags kept = load<Flags>(&terms) & load<Flags>(kNoneThenAll.flags + count + v * kLanes<T>);
        sums[v] += load<V>(&kept);
    }

    // It overwrites the lanes.
    template <int Half = kSumLanes / 2>
    ALWAYS_INLINE T fold() {
        if constexpr (Half >= kLanes<T>) {
            UNROLLED_FOR (int v = 0; v < Half / kLanes<T>; ++v) sums[v] += sums[v + Half / kLanes<T>];
        } else {
            sums[0] += shuffle<Shift<Half>>(sums[0], sums[0]);
        }
        if constexpr (Half > 1) return fold<Half / 2>();
        else return sums[0][0];
    }
};

// Adds `terms(X{}, i)` for `count` values of i from `first`, where X is T or a vector. It may ask for a term twice.
// Preconditions: those terms lie within one chunk.
template <class T, int Count, class Terms>
CONVDROP_INLINE void add_run(SumLanes<T> (&lanes)[Count], int64_t first, int64_t count, Terms terms) {
    constexpr int kVectors = SumLanes<T>::kVectors;
    const int64_t rest = uint64_t(count) % kSumLanes, end = first + count;
    for (int64_t i = first; i < end - rest; i += kSumLanes)
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
            const auto values = terms(Vector<T>{}, i + v * kLanes<T>);
            UNROLLED_FOR (int k = 0; k < Count; ++k) lanes[k].sums[v] += values.of[k];
        }
    if (!rest) return;
    if (count < kSumLanes) {
        T spilled[Count][kSumLanes];
        UNROLLED_FOR (int k = 0; k < Count; ++k) lanes[k].write(reinterpret_cast<char*>(spilled[k]));
        _Pragma("GCC unroll 1") for (int64_t i = 0; i < count; ++i) {
            const auto values = terms(T{}, first + i);
            UNROLLED_FOR (int k = 0; k < Count; ++k) spilled[k][i] += values.of[k];
        }
        UNROLLED_FOR (int k = 0; k < Count; ++k) lanes[k].read(reinterpret_cast<char*>(spilled[k]));
    }
    UNROLLED_FOR (int k = 0; k < Count; ++k) lanes[k].rotate(rest);
    if (count < kSumLanes) return;
    // The run's last block overlaps the one before.
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
        if ((v + 1) * kLanes<T> <= kSumLanes - rest) continue;
        const auto values = terms(Vector<T>{}, end - kSumLanes + v * kLanes<T>);
        UNROLLED_FOR (int k = 0; k < Count; ++k) lanes[k].add_last(v, values.of[k], rest);
    }
}

// Whole sums of `runs` runs of `length` terms, in the order of docs/numerics.md. `terms_of(run)` gives what `add_run` takes.
template <class T, int Count, class TermsOf>
CONVDROP_INLINE Several<T, Count> sum_runs(int64_t runs, int64_t length, TermsOf terms_of) {
    T pending[Count][64];
    int64_t chunk = 0;
    for (int64_t run = 0, first = 0; run < runs; ++chunk) {
        std::conditional_t<kVectorBytes != 0, SumLanes<T>, T[kSumLanes]> lanes[Count] = {};
        for (int64_t done = 0; done < kSumChunk && run < runs;) {
            const int64_t count = smaller(length - first, kSumChunk - done);
            const auto terms = terms_of(run);
            if constexpr (kVectorBytes != 0) {
                add_run(lanes, first, count, terms);
            } else {
                for (int64_t i = 0; i < count; ++i) {
                    const auto values = terms(T{}, first + i);
                    for (int k = 0; k < Count; ++k) lanes[k][(done + i) % kSumLanes] += values.of[k];
                }
            }
            done += count, first += count;
            if (first == length) first = 0, ++run;
        }
        UNROLLED_FOR (int k = 0; k < Count; ++k) {
            if constexpr (kVectorBytes != 0) merge_in(pending[k], chunk, lanes[k].fold());
            else merge_in(pending[k], chunk, fold_lanes(lanes[k]));
        }
    }
    Several<T, Count> totals;
    UNROLLED_FOR (int k = 0; k < Count; ++k) totals.of[k] = chunk == 1 ? pending[k][0] : merged(pending[k], chunk);
    return totals;
}

}  // namespace
}  // namespace convdrop

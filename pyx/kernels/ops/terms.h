// Adds an operator's values to the lanes of a sum as they are made.
#pragma once
#include "ops/operators.h"

namespace convdrop {
namespace {

template <class T>
struct NoneThenAll {
    Bits<T> flags[2 * kSumLanes] = {};
    constexpr NoneThenAll() {
        for (int i = kSumLanes; i < 2 * kSumLanes; ++i) flags[i] = ~Bits<T>(0);
    }
};

template <template <class> class Operation, class T, class Signature = typename Operation<T>::Signature>
struct AddTerms;

// The lanes are turned after each row, so that the next term belongs to the first. Folding them adds the same pairs
// however far they have been turned.
template <template <class> class Operation, class T, class... In>
struct AddTerms<Operation, T, T(In...)> {
    using V = Vector<T>;
    using Flags = Vector<Bits<T>>;
    static constexpr int kVectors = kSumLanes / kLanes<T>;
    static constexpr NoneThenAll<T> kNoneThenAll = {};
    V sums[kVectors];

    CONVDROP_INLINE V terms(int64_t first, Feed<In>... feeds) { return Operation<V>::value(load<V>(feeds.at + first * feeds.step)...); }

    ALWAYS_INLINE void read(const char* lanes) {
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[v] = load<V>(lanes + v * sizeof(V));
    }

    ALWAYS_INLINE void write(char* lanes) const {
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) store(lanes + v * sizeof(V), sums[v]);
    }

    // Lane `by` becomes the first.
    template <int Step = 1>
    ALWAYS_INLINE void turn(int64_t by) {
        if (by & Step) {
            V before[kVectors];
            UNROLLED_FOR (int v = 0; v < kVectors; ++v) before[v] = sums[v];
            UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
                if constexpr (Step < kLanes<T>) sums[v] = shuffle<Shift<Step>>(before[v], before[(v + 1) % kVectors]);
                else sums[v] = before[(v + Step / kLanes<T>) % kVectors];
            }
        }
        if constexpr (2 * Step < kSumLanes) turn<2 * Step>(by);
    }

    ALWAYS_INLINE void row(int64_t count, Feed<In>... feeds) {
        const int64_t rest = count % kSumLanes;
        for (int64_t first = 0; first < count - rest; first += kSumLanes)
            UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[v] += terms(first + v * kLanes<T>, feeds...);
        if (!rest) return;
        if (count < kSumLanes) {
            T lanes[kSumLanes];
            write(reinterpret_cast<char*>(lanes));
            for (int64_t i = 0; i < count; ++i) lanes[i] += Operation<T>::value(load<In>(feeds.at + i * feeds.step)...);
            read(reinterpret_cast<char*>(lanes));
        }
        turn(rest);
        if (count < kSumLanes) return;
        // The row's last block overlaps the one before. The terms that were added then become +0, which changes no lane.
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
            const V values = terms(count - kSumLanes + v * kLanes<T>, feeds...);
            const Flags kept = load<Flags>(&values) & load<Flags>(kNoneThenAll.flags + rest + v * kLanes<T>);
            sums[v] += load<V>(&kept);
        }
    }

    template <unsigned Dense, int... Index>
    CONVDROP_INLINE void rows(const Box& box, std::integer_sequence<int, Index...>) {
        alignas(64) char copies[sizeof...(In)][kShortestRow * 8];
        AddTerms self;
        self.read(box.data[0]);
        for (int64_t k = 0; k < box.size[2]; ++k)
            for (int64_t j = 0; j < box.size[1]; ++j) self.row(box.size[0], feed_of<In, Dense, Index>(box, j, k, copies[Index])...);
        self.write(box.data[0]);
    }

    static void run(const Box* box) {
        constexpr unsigned kUsual = kUsuallyDense<Operation>;
        constexpr auto kOperands = std::make_integer_sequence<int, sizeof...(In)>{};
        dense_operands(*box, sizeof...(In)) == kUsual ? rows<kUsual>(*box, kOperands) : rows<0>(*box, kOperands);
    }
};

}  // namespace
}  // namespace convdrop

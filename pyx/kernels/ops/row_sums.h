// Sums of many short rows in one call, and sums of rows that lie side by side.
#pragma once
#include "moments.h"
#include "ops/fold_each.h"
#include "ops/lanes.h"
#include "ops/terms.h"

namespace convdrop {
namespace {

template <template <class> class Operation, class T, class Indices = std::make_integer_sequence<int, kOperandsOf<Operation, T>>>
struct SumRows;

// In each kernel, the operands of kUsuallyDense vary along a row, and the others have one value for each row.
template <template <class> class Operation, class T, int... Index>
struct SumRows<Operation, T, std::integer_sequence<int, Index...>> {
    using V = Vector<T>;
    static constexpr int kVectors = kSumLanes / kLanes<T>;
    static constexpr unsigned kDense = kUsuallyDense<Operation>;

    // The lanes of one chunk, folded down to one vector.
    CONVDROP_INLINE V lanes_of(const char* const (&from)[sizeof...(Index)], int64_t first, int64_t count) {
        const V same[] = {fetch<T, true>(from[Index])...};
        const int64_t rest = uint64_t(count) % kSumLanes, whole = (first + count - rest) * sizeof(T);
        V sums[kVectors];
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[v] = V{};
        for (int64_t at = first * sizeof(T); at < whole; at += kSumLanes * sizeof(T))
            UNROLLED_FOR (int v = 0; v < kVectors; ++v)
                sums[v] += Operation<V>::value((kDense >> Index & 1 ? load<V>(from[Index] + at + v * sizeof(V)) : same[Index])...);
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
            if (rest <= v * kLanes<T>) continue;
            const FirstLanes<T> part = {int(smaller(rest - v * kLanes<T>, kLanes<T>))};
            const V terms =
                Operation<V>::value((kDense >> Index & 1 ? part.load(from[Index] + whole + v * sizeof(V)) : same[Index])...);
            sums[v] = part.mask() ? sums[v] + terms : sums[v];
        }
        UNROLLED_FOR (int half = kVectors / 2; half > 0; half /= 2)
            UNROLLED_FOR (int v = 0; v < half; ++v) sums[v] += sums[v + half];
        return sums[0];
    }

    // Preconditions: loop 0 runs along a row of fewer than 2^kMostLevels chunks, and is dense. Loop 1 runs over the rows, and is
    // dense in the result.
    static void along(const Box* box) {
        const int64_t length = box->size[0], stride[] = {box->stride[1 + Index][1]...};
        for (int64_t row = 0; row < box->size[1]; row += kLanes<T>) {
            const int64_t rows = smaller(kLanes<T>, box->size[1] - row);
            V pending[kMostLevels], lanes[kLanes<T>];
            int64_t chunk = 0;
            for (int64_t first = 0; first < length; first += kSumChunk, ++chunk) {
                const int64_t count = smaller(kSumChunk, length - first);
                const char* from[] = {box->data[1 + Index] + row * stride[Index]...};
                for (int64_t i = 0; i < rows; ++i) {
                    if (i) ((from[Index] += stride[Index]), ...);
                    lanes[i] = lanes_of(from, first, count);
                }
                for (int64_t i = rows; i < kLanes<T>; ++i) lanes[i] = V{};
                merge_in(pending, chunk, fold_each<T>(lanes, [](V a, V b) { return a + b; }));
            }
            store_first<T>(box->data[0] + row * sizeof(T), merged(pending, chunk), rows);
        }
    }

    // Preconditions: loop 0 runs over the rows, of which there are at least kShortestRow, and is dense in every slot. Loop 1 runs
    // along one chunk. `scratch` holds kSumLanes elements for each row, with the rows rounded up to kShortestRow.
    static void across(const Box* box, char* scratch) {
        const int64_t count = box->size[1], stride[] = {box->stride[1 + Index][1]...};
        const int64_t last = (box->size[0] - kLanes<T>)*sizeof(T), pitch = (last + 2 * sizeof(V) - 1) / sizeof(V) * sizeof(V);
        const char* const first[] = {box->data[1 + Index]...};
        // A ragged end is a last vector that overlaps the one before, and has lanes of its own.
        const auto each_vector = [=](auto visit) ALWAYS_INLINE {
            for (int64_t at = 0; at < last; at += sizeof(V)) visit(at, at);
            visit(last, pitch - sizeof(V));
        };
        const auto term = [&](int64_t i, int64_t at) ALWAYS_INLINE {
            return Operation<V>::value(load<V>(first[Index] + ((kDense >> Index & 1 ? i * stride[Index] : 0) + at))...);
        };
        int64_t lanes = smaller(count, kSumLanes);
        for (int64_t i = 0; i < lanes; ++i)
            each_vector([&](int64_t at, int64_t place) ALWAYS_INLINE { store(scratch + i * pitch + place, V{} + term(i, at)); });
        for (int64_t i = kSumLanes; i < count; ++i) {
            char* const lane = scratch + i % kSumLanes * pitch;
            each_vector([&](int64_t at, int64_t place) ALWAYS_INLINE { store(lane + place, load<V>(lane + place) + term(i, at)); });
        }
        // A lane that took no element is +0, and adding it would change nothing.
        for (int64_t half = kSumLanes / 2; half > 0; lanes = smaller(lanes, half), half /= 2)
            for (int64_t at = 0; at < (lanes - half) * pitch; at += sizeof(V))
                store(scratch + at, load<V>(scratch + at) + load<V>(scratch + half * pitch + at));
        char* const totals = box->data[0];
        each_vector([&](int64_t at, int64_t place) ALWAYS_INLINE { store(totals + at, load<V>(scratch + place)); });
    }

    // Adds Count terms to one lane of every row: those from `first` on, kSumLanes apart.
    template <int Count>
    CONVDROP_INLINE void add_to_lane(const Box& box, char* lane, int64_t first) {
        const int64_t last = (box.size[0] - kLanes<T>)*sizeof(T), apart[] = {kSumLanes * box.stride[1 + Index][1]...};
        const char* const from[] = {box.data[1 + Index] + (kDense >> Index & 1 ? first * box.stride[1 + Index][1] : 0)...};
        const auto added = [&](int64_t at) ALWAYS_INLINE {
            V sum = load<V>(lane + at);
            UNROLLED_FOR (int k = 0; k < Count; ++k)
                sum += Operation<V>::value(load<V>(from[Index] + ((kDense >> Index & 1 ? k * apart[Index] : 0) + at))...);
            return sum;
        };
        // A ragged end overlaps the vector before it, so it is computed first.
        const V end = added(last);
        for (int64_t at = 0; at < last; at += sizeof(V)) store(lane + at, added(at));
        store(lane + last, end);
    }

    // The first `lanes` lanes of what `across` folds. Preconditions: the loops are as there, `lanes` is at most kSumLanes, and the
    // result is those lanes, one after another. They start at +0.
    static void some_lanes(const Box* box, int64_t lanes) {
        constexpr int kAtOnce = 4;
        const int64_t count = box->size[1], pitch = box->size[0] * sizeof(T);
        int64_t done = 0;
        for (; done + (kAtOnce - 1) * kSumLanes + lanes <= count; done += kAtOnce * kSumLanes)
            for (int64_t i = 0; i < lanes; ++i) add_to_lane<kAtOnce>(*box, box->data[0] + i * pitch, done + i);
        for (; done < count; done += kSumLanes)
            for (int64_t i = 0; i < smaller(lanes, count - done); ++i) add_to_lane<1>(*box, box->data[0] + i * pitch, done + i);
    }
};

}  // namespace
}  // namespace convdrop

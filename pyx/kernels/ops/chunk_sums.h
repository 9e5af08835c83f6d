// The steps of a sum whose terms are already in memory: the sum of one chunk, and the additions that merge chunks.
#pragma once
#include "ops/map.h"

namespace convdrop {
namespace {

// Preconditions: `total` is dense, and apart from the values.
template <class T>
void accumulate(char* total, const char* values, int64_t stride, int64_t count) {
    auto add = [](T a, T b) { return a + b; };
    if (stride == sizeof(T)) map_row<T, T, T>(total, sizeof(T), total, sizeof(T), values, sizeof(T), count, add);
    else map_row<T, T, T>(total, sizeof(T), total, sizeof(T), values, stride, count, add);
}

// Preconditions: the values are dense, and at most kSumChunk.
template <class T>
void sum_chunk(char* total, const char* values, int64_t count) {
    constexpr int kVectors = kSumLanes / kLanes<T>;
    Vector<T> sums[kVectors] = {};
    for (; count >= kSumLanes; count -= kSumLanes, values += sizeof sums)
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[v] += load<Vector<T>>(values + v * sizeof sums[0]);
    T lanes[kSumLanes];
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) store(lanes + v * kLanes<T>, sums[v]);
    for (int i = 0; i < count; ++i) lanes[i] += load<T>(values + i * sizeof(T));
    UNROLLED_FOR (int half = kSumLanes / 2; half > 0; half /= 2)
        for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
    store(total, lanes[0]);
}

}  // namespace
}  // namespace convdrop

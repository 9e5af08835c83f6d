// A stable merge sort of the indices in each row. Each thread finds the place of one index, so none waits for another.
#pragma once
#include "pooling.h"
#include "common/strided.cu"

namespace convdrop {

struct SortParameters {
    int64_t* merged;
    const int64_t* runs;  // sorted runs of `width` indices
    const T* keys;
    int64_t width;  // a power of two
    int64_t rows;
    Divisor length;
};

// Makes the first runs, by counting the keys that come earlier.
// Requires: `keys` and `merged` are dense, with `rows` rows.
CONVDROP_KERNEL(sort_runs, SortParameters, kThreads) {
    int64_t row = thread_number(first_block), index = p.length.take(row), start = index & -p.width, place = start;
    if (row >= p.rows) return;
    const T* keys = p.keys + row * p.length.value;
    for (int64_t other = start; other < least(start + p.width, p.length.value); ++other)
        place += other < index ? !beats(keys[other], keys[index]) : beats(keys[index], keys[other]);
    p.merged[row * p.length.value + place] = index;
}

// Merges neighbouring runs, by a binary search in the other one. Of equal keys, those of the first run come first.
// Requires: `runs` holds sorted runs of `width`, and lies apart from `merged`.
CONVDROP_KERNEL(merge_runs, SortParameters, kThreads) {
    int64_t row = thread_number(first_block), place = p.length.take(row), start = place & -p.width, other = start ^ p.width;
    if (row >= p.rows) return;
    const T* keys = p.keys + row * p.length.value;
    const int64_t* runs = p.runs + row * p.length.value;
    T key = keys[runs[place]];
    int64_t low = other;
    for (int64_t high = least(other + p.width, p.length.value); low < high;) {
        int64_t middle = (low + high) / 2;
        T rival = keys[runs[middle]];
        if (other < start ? !beats(rival, key) : beats(key, rival)) low = middle + 1;
        else high = middle;
    }
    p.merged[row * p.length.value + least(start, other) + (place - start) + (low - other)] = runs[place];
}

}  // namespace convdrop

// Pooling and its adjoints, as include/pooling.h defines them. A thread makes one target.
#pragma once
#include "arithmetic.h"
#include "pooling.h"
#include "common/strided.cu"

namespace convdrop {

template <int Bytes>
struct UnsignedOf {
    using Word = uint64_t;
};
template <>
struct UnsignedOf<4> {
    using Word = uint32_t;
};
using Mark = UnsignedOf<sizeof(T)>::Word;

// The nest runs over targets. An operand that is shaped like the sources has spatial strides of 0 in it, since its window supplies
// those offsets. Three more operands, each with stride 1 on one axis, give the target's coordinates.
enum { kTarget, kSource, kMarks, kCoordinates, kPoolOperands = kCoordinates + 3 };

struct PoolParameters {
    T* out;
    const T* x;
    Mark* marks;
    int64_t mode;
    struct {
        Span span;
        int64_t size, x_stride, mark_stride, pitch;  // the pitch is that of the positions that marks hold
    } axes[3];
    ThreadNest<kPoolOperands> nest;
};

// Requires: three spatial axes; no window of a maximum is empty; `marks` may be null only for a sum or a maximum.
CONVDROP_KERNEL(pool, PoolParameters, kThreads) {
    int64_t number = thread_number(first_block), offsets[kPoolOperands] = {};
    if (number >= p.nest.count) return;
    p.nest.locate(number, offsets);
    Range ranges[3];
    Mark mark = 0;
    const T* x = p.x + offsets[kSource];
    int64_t first = 0;
    UNROLLED_FOR (int a = 0; a < 3; ++a) {
        ranges[a] = range_of(p.axes[a].span, offsets[kCoordinates + a], p.axes[a].size);
        mark += (p.mode == kPoolMax ? ranges[a].first : offsets[kCoordinates + a]) * p.axes[a].pitch;
        first += ranges[a].first * p.axes[a].x_stride;
    }
    T result = p.mode == kPoolMax ? x[first] : T(0);
    const auto &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
    for (int64_t d = ranges[0].first; d < ranges[0].end; d += depth.span.step) {
        for (int64_t h = ranges[1].first; h < ranges[1].end; h += height.span.step) {
            for (int64_t w = ranges[2].first; w < ranges[2].end; w += width.span.step) {
                T value = x[d * depth.x_stride + h * height.x_stride + w * width.x_stride];
                if (p.mode != kPoolMax) {
                    int64_t marked = offsets[kMarks] + d * depth.mark_stride + h * height.mark_stride + w * width.mark_stride;
                    if (p.mode == kPoolSum || p.marks[marked] == mark) result = wrapping(result) + wrapping(value);
                } else if (beats(value, result)) {
                    result = value;
                    mark = d * depth.pitch + h * height.pitch + w;
                }
            }
        }
    }
    p.out[offsets[kTarget]] = result;
    if (p.mode == kPoolMax && p.marks) p.marks[offsets[kMarks]] = mark;
}

}  // namespace convdrop

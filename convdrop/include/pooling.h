// Which source positions each target position of a pooling reads, and which of two values is the maximum.
#pragma once
#include "contract.h"

namespace convdrop {

// Sources are visited in row-major order. A mark is an unsigned integer as wide as an element.
enum PoolMode {
    kPoolSum,     // their sum, from +0
    kPoolMax,     // the first that no later one beats; its mark, if wanted, is its row-major position in the plane
    kPoolUnmark,  // the sum, from +0, of those whose mark is the target's own row-major position
};

// One axis. Target i reads from (i * scale + begin) // divisor up to (i * scale + end) // divisor, by `step`.
struct Span {
    int64_t scale, begin, end, divisor, step;
};

struct Range {
    int64_t first, end;
};

CONVDROP_INLINE int64_t divided_down(int64_t a, int64_t b) { return b == 1 ? a : a / b - (a % b < 0); }

// Only the part within a source of `size` positions. For kPoolMax it is never empty.
CONVDROP_INLINE Range range_of(const Span& span, int64_t target, int64_t size) {
    int64_t first = divided_down(target * span.scale + span.begin, span.divisor);
    int64_t end = divided_down(target * span.scale + span.end, span.divisor);
    if (first < 0) first -= divided_down(first, span.step) * span.step;
    return {first, end < size ? end : size};
}

// NaN beats any number. This also serves vectors, for which it gives a mask.
template <class V>
CONVDROP_INLINE auto beats(V candidate, V best) {
    return ((candidate <= best) == 0) & (best == best);
}

}  // namespace convdrop

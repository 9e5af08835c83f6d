// Exact operations that must mean the same for every element type, with no undefined case.
#pragma once
#include "transcendental.h"

namespace convdrop {

template <class T>
constexpr bool kIsFloat = T(0.5) != T(0);

// A type in which sums and products wrap around.
CONVDROP_INLINE uint64_t wrapping(int64_t x) { return uint64_t(x); }
template <class T>
CONVDROP_INLINE T wrapping(T x) {
    return x;
}

template <class T>
CONVDROP_INLINE T absolute(T x) {
    if constexpr (kIsFloat<T>) return magnitude(x);
    else return x > 0 ? x : T(0 - wrapping(x));
}

// A NaN in either gives NaN. Of two equal values, the first is returned.
template <class T>
CONVDROP_INLINE T larger(T a, T b) {
    return (b > a) | (b != b) ? b : a;
}

template <class T>
CONVDROP_INLINE T lesser(T a, T b) {
    return (b < a) | (b != b) ? b : a;
}

// A product in which 0 times an infinity is 0, as a term with no weight is.
template <class T>
CONVDROP_INLINE T absorbing_product(T a, T b) {
    T product = a * b;
    return (product != product) & (a == a) & (b == b) ? T(0) : product;
}

// Beyond it every gate, such as the logistic function, is exactly 0 or 1, and has no slope. A factor that is held within
// it changes no product with such a 0, but cannot make one NaN.
constexpr int kSaturated = 10000;

template <class T>
CONVDROP_INLINE T saturated_below(T x) {
    return x < T(-kSaturated) ? T(-kSaturated) : x;
}

template <class T>
CONVDROP_INLINE T saturated(T x) {
    return x > T(kSaturated) ? T(kSaturated) : saturated_below(x);
}

// Towards zero. Processors disagree on what is out of range: here it saturates, and NaN gives 0.
template <class T>
CONVDROP_INLINE int64_t truncated(T x) {
    if constexpr (kIsFloat<T>) return x >= T(0x1p63) ? INT64_MAX : x < T(-0x1p63) ? INT64_MIN : x != x ? 0 : int64_t(x);
    else return int64_t(x);
}

template <class T>
CONVDROP_INLINE T whole_below(T x) {
    T nearest = nearest_whole(x);
    return nearest > x ? nearest - 1 : nearest;
}

// The remainder of a division that is rounded towards zero. An integer divisor of 0 gives 0.
template <class T>
CONVDROP_INLINE T leftover(T a, T b) {
    if constexpr (kIsFloat<T>) {
        T left = magnitude(a), divisor = magnitude(b), step = divisor;
        if (!(left < Format<T>::kInfinity && divisor > 0)) return not_a_number<T>();
        if (left < divisor) return a;
        while (step * 2 <= left) step *= 2;
        for (; step >= divisor; step *= T(0.5)) left = left >= step ? left - step : left;
        return with_sign(left, a);
    } else {
        return b == 0 || int64_t(b) == -1 ? T(0) : T(a % b);
    }
}

template <class T>
CONVDROP_INLINE bool signs_differ(T left, T divisor) {
    return left != 0 && (left > 0) != (divisor > 0);
}

// Python's % and //.
template <class T>
CONVDROP_INLINE T floored_remainder(T a, T b) {
    T left = leftover(a, b);
    return signs_differ(left, b) ? T(left + b) : left;
}

template <class T>
CONVDROP_INLINE T floored_quotient(T a, T b) {
    T left = leftover(a, b), less = T(signs_differ(left, b));
    if constexpr (kIsFloat<T>) return b == 0 ? a / b : nearest_whole((a - left) / b) - less;
    else return b == 0 ? T(0) : int64_t(b) == -1 ? T(0 - wrapping(a)) : T(a / b - less);
}

}  // namespace convdrop

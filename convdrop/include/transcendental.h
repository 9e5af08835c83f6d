// exp, log, pow, tanh and the logistic function, from IEEE operations alone.
// They select rather than branch, so that a compiler can vectorise a loop over them.
#pragma once
#include "contract.h"

namespace convdrop {

template <class T>
struct Format {
    static constexpr bool kSingle = sizeof(T) == 4;
    static constexpr int kFractionBits = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
    static constexpr T kUnit = T(int64_t(1) << kFractionBits);  // from here on, every number is whole
    static constexpr T kSmallestNormal = T(kSingle ? 0x1p-126 : 0x1p-1022);
    static constexpr T kInfinity = T(__builtin_huge_val());
    static constexpr T kLn2 = T(0.6931471805599453), kLn2Rest = T(kSingle ? -1.904654299957768e-9 : 2.3190468138462996e-17);
    static constexpr T kLog2E = T(1.4426950408889634), kLog2ERest = T(kSingle ? 1.925962991126617e-8 : 2.0355273740931033e-17);
};

template <class T>
CONVDROP_INLINE T not_a_number() {
    return same_bits<T>(~bits_of(T(0)) >> 1);
}

template <class T>
CONVDROP_INLINE T magnitude(T x) {
    return same_bits<T>(bits_of(x) & ~bits_of(T(-0.0)));
}

// `value` must have no sign of its own.
template <class T>
CONVDROP_INLINE T with_sign(T value, T of) {
    return same_bits<T>(bits_of(value) | (bits_of(of) & bits_of(T(-0.0))));
}

// The nearest whole number, and the even one of two.
template <class T>
CONVDROP_INLINE T nearest_whole(T x) {
    T size = magnitude(x);
    return size < Format<T>::kUnit ? with_sign((size + Format<T>::kUnit) - Format<T>::kUnit, x) : x;
}

// The first `Terms` coefficients, lowest power first.
template <int Terms = 100, class T, class... Others>
CONVDROP_INLINE T polynomial(T x, double first, Others... others) {
    if constexpr (Terms == 1 || sizeof...(others) == 0) return T(first);
    else return fused(polynomial<Terms - 1>(x, others...), x, T(first));
}

// A number in twice the precision: high + low.
template <class T>
struct Wide {
    T high, low;
};

template <class T>
CONVDROP_INLINE T rounded(Wide<T> x) {
    return x.high + x.low;
}

// Exact if `a` is zero or the larger in size.
template <class T>
CONVDROP_INLINE Wide<T> ordered_sum(T a, T b) {
    T sum = a + b;
    return {sum, (a - sum) + b};
}

template <class T>
CONVDROP_INLINE Wide<T> exact_sum(T a, T b) {
    T sum = a + b, from_b = sum - a;
    return {sum, (a - (sum - from_b)) + (b - from_b)};
}

template <class T>
CONVDROP_INLINE Wide<T> exact_product(T a, T b) {
    return {a * b, fused(a, b, -(a * b))};
}

// For x within 1 of zero.
template <class T>
CONVDROP_INLINE Wide<T> plus_one(Wide<T> x) {
    Wide<T> sum = ordered_sum(T(1), x.high);
    return {sum.high, sum.low + x.low};
}

template <class T>
CONVDROP_INLINE Wide<T> quotient(Wide<T> a, Wide<T> b) {
    T inverse = 1 / b.high, first = a.high * inverse;
    return {first, (fused(-first, b.high, a.high) + fused(-first, b.low, a.low)) * inverse};
}

// For a whole `power` that gives a normal number. The sum leaves the biased power in the lowest bits.
template <class T>
CONVDROP_INLINE T power_of_two(T power) {
    return same_bits<T>(bits_of(power + (Format<T>::kUnit + Format<T>::kBias)) << Format<T>::kFractionBits);
}

// In two steps, so that the result may overflow or be subnormal.
template <class T>
CONVDROP_INLINE T times_power_of_two(T x, T power) {
    constexpr T kShift = T(1.5) * Format<T>::kUnit;
    T half = fused(power, T(0.5), kShift) - kShift;
    return x * power_of_two(half) * power_of_two(power - half);
}

// 2^power * (1 + excess)
template <class T>
struct Exponential {
    T power;
    Wide<T> excess;
};

template <class T>
CONVDROP_INLINE Exponential<T> exponential_parts(Wide<T> x) {
    using F = Format<T>;
    constexpr T kLimit = F::kSingle ? 110 : 760, kShift = T(1.5) * F::kUnit;
    bool beyond = magnitude(x.high) > kLimit;
    T high = beyond ? with_sign(kLimit, x.high) : x.high, low = beyond ? T(0) : x.low;
    T power = fused(high, F::kLog2E, kShift) - kShift;
    T r = fused(power, -F::kLn2, high), rest = fused(power, -F::kLn2Rest, low);
    T tail = r * r *
             polynomial<F::kSingle ? 7 : 13>(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
                                             1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800, 1. / 87178291200);
    return {power, ordered_sum(r, fused(rest, 1 + (r + tail), tail))};
}

template <class T>
CONVDROP_INLINE T exponential(T x, T low = 0) {
    Exponential<T> parts = exponential_parts(Wide<T>{x, low});
    return times_power_of_two(rounded(plus_one(parts.excess)), parts.power);
}

// exp(x) - 1, for x <= 0.
template <class T>
CONVDROP_INLINE Wide<T> exponential_minus_one(T x) {
    Exponential<T> parts = exponential_parts(Wide<T>{x < -50 ? T(-50) : x, 0});
    T scale = power_of_two(parts.power);
    Wide<T> whole = ordered_sum(T(-1), scale), sum = ordered_sum(whole.high, scale * parts.excess.high);
    return {sum.high, sum.low + fused(scale, parts.excess.low, whole.low)};
}

template <class T>
CONVDROP_INLINE T hyperbolic_tangent(T x) {
    Wide<T> m = exponential_minus_one(-2 * magnitude(x)), divisor = ordered_sum(T(2), m.high);
    return with_sign(magnitude(rounded(quotient(m, Wide<T>{divisor.high, divisor.low + m.low}))), x);
}

template <class T>
CONVDROP_INLINE T logistic(T x) {
    Exponential<T> parts = exponential_parts(Wide<T>{-magnitude(x), 0});
    Wide<T> mantissa = plus_one(parts.excess);
    // Further down, the divisor is 1 to any precision that matters.
    T scale = power_of_two(parts.power < -70 ? T(-70) : parts.power);
    Wide<T> divisor = plus_one(Wide<T>{mantissa.high * scale, mantissa.low * scale});
    bool negative = x < 0;
    T ratio = rounded(quotient(Wide<T>{negative ? mantissa.high : T(1), negative ? mantissa.low : T(0)}, divisor));
    return times_power_of_two(ratio, negative ? parts.power : T(0));
}

// log(2^k * (1 + f)), for a whole k and an f near 0: log(1 + f) = 2 atanh(f / (2 + f)).
template <class T, class F = Format<T>>
CONVDROP_INLINE Wide<T> logarithm_of_reduced(T k, T f) {
    Wide<T> s = quotient(Wide<T>{f, 0}, ordered_sum(T(2), f)), whole = exact_product(k, T(F::kLn2));
    T z = s.high * s.high;
    T series = polynomial<F::kSingle ? 5 : 11>(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21,
                                               2. / 23);
    T tail = fused(s.high * z, series, 2 * fused(s.low, z, s.low));
    Wide<T> sum = ordered_sum(whole.high, 2 * s.high);
    return ordered_sum(sum.high, tail + (sum.low + fused(k, F::kLn2Rest, whole.low)));
}

// For a positive, finite x.
template <class T>
CONVDROP_INLINE Wide<T> logarithm_parts(T x) {
    using F = Format<T>;
    bool subnormal = x < F::kSmallestNormal;
    auto lowest = bits_of(T(0.7071067811865476)), bits = bits_of(subnormal ? x * F::kUnit : x) + (bits_of(T(1)) - lowest);
    T k = same_bits<T>(bits >> F::kFractionBits | bits_of(F::kUnit)) - (F::kUnit + F::kBias) - (subnormal ? T(F::kFractionBits) : T(0));
    T f = same_bits<T>((bits & (bits_of(F::kSmallestNormal) - 1)) + lowest) - 1;
    return logarithm_of_reduced(k, f);
}

// `usual` if x is positive and finite, or else any logarithm's value at x.
template <class T>
CONVDROP_INLINE T logarithm_or(T x, T usual) {
    T special = x == 0 ? -Format<T>::kInfinity : x < 0 ? not_a_number<T>() : x;
    return (x > 0) & (x < Format<T>::kInfinity) ? usual : special;
}

template <class T>
CONVDROP_INLINE T logarithm(T x) {
    return logarithm_or(x, logarithm_parts(x).high);
}

template <class T>
CONVDROP_INLINE T binary_logarithm(T x) {
    Wide<T> log = logarithm_parts(x);
    return logarithm_or(x, fused(log.high, Format<T>::kLog2E, fused(log.high, Format<T>::kLog2ERest, log.low * Format<T>::kLog2E)));
}

template <class T>
CONVDROP_INLINE T logarithm_of_one_plus(T x) {
    Wide<T> sum = exact_sum(T(1), x), log = logarithm_parts(sum.high);
    return sum.high == 1 ? x : logarithm_or(sum.high, log.high + (log.low + sum.low / sum.high));
}

// With the special values of C's pow.
template <class T>
CONVDROP_INLINE T raised(T base, T exponent) {
    T size = magnitude(base);
    Wide<T> log = logarithm_parts(size), product = exact_product(exponent, logarithm_or(size, log.high));
    T value = exponential(product.high, fused(exponent, log.low, product.low));
    bool whole = nearest_whole(exponent) == exponent, odd = whole & (2 * nearest_whole(exponent * T(0.5)) != exponent);
    value = (size == 1) & whole ? T(1) : value;
    value = odd ? with_sign(value, base) : value;
    value = (base < 0) & (size < Format<T>::kInfinity) & !whole ? not_a_number<T>() : value;
    return (exponent == 0) | (base == 1) ? T(1) : value;
}

}  // namespace convdrop

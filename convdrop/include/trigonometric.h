// The sine, the cosine and the angle of a point, from IEEE operations alone.
#pragma once
#include "transcendental.h"

namespace convdrop {

// pi / 2 in three parts, and the largest angle that those reduce accurately.
template <class T>
struct QuarterTurn {
    static constexpr bool kSingle = sizeof(T) == 4;
    static constexpr T kHigh = T(0x1.921fb54442d18p+0), kMiddle = T(kSingle ? -0x1.777a5cp-25 : 0x1.1a62633145c07p-54);
    static constexpr T kLow = T(kSingle ? -0x1.ee59dap-50 : -0x1.f1976b7ed8fbcp-110), kFar = T(kSingle ? 0x1p17 : 0x1p40);
};

// sin(r + quarters * pi / 2), for r within about pi / 4 of zero. Only the lowest two bits of `quarters` count.
template <class T, class Bits>
CONVDROP_INLINE T reduced_sine(Wide<T> r, Bits quarters) {
    constexpr int kTerms = sizeof(T) == 4 ? 4 : 8;
    T z = r.high * r.high, half = T(0.5) * z, bulk = 1 - half;
    T odd = polynomial<kTerms>(z, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800, -1. / 1307674368000,
                               1. / 355687428096000);
    T even = polynomial<kTerms>(z, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600, -1. / 87178291200,
                                1. / 20922789888000, -1. / 6402373705728000);
    T sine = r.high + fused(r.high * z, odd, r.low * bulk);
    T cosine = bulk + (((1 - bulk) - half) + fused(z * z, even, -r.high * r.low));
    T value = quarters & 1 ? cosine : sine;
    return quarters & 2 ? -value : value;
}

// sin(x + quarters * pi / 2), for `quarters` of 0 or 1. From kFar on, `far_sine` must replace it.
template <class T>
CONVDROP_INLINE T near_sine(T x, T quarters) {
    using Q = QuarterTurn<T>;
    constexpr T kShift = T(1.5) * Format<T>::kUnit;
    T shifted = fused(x, T(0.6366197723675814), kShift), count = shifted - kShift;
    Wide<T> middle = exact_product(count, Q::kMiddle), r = exact_sum(fused(count, -Q::kHigh, x), -middle.high);
    T value = reduced_sine(Wide<T>{r.high, fused(count, -Q::kLow, r.low - middle.low)}, bits_of(shifted + quarters));
    return (x == 0) & (quarters == 0) ? x : value;
}

// The bits of 2 / pi, after 64 zeros.
CONVDROP_CONSTANTS uint32_t kTwoOverPi[] = {0,          0,          0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041,
                                        0xfe5163ab, 0xdebbc561, 0xb7246e3a, 0x424dd2e0, 0x06492eea, 0x09d1921c, 0xfe1deb1c, 0xb129a73e,
                                        0xe88235f5, 0x2ebb4484, 0xe99c7026, 0xb45f7e41, 0x3991d639, 0x835339f4, 0x9c845f8b, 0xbdf9283b,
                                        0x1ff897ff, 0xde05980f, 0xef2f118b, 0x5a0a6d1f, 0x6d367ecf, 0x27cb09b7, 0x4f463f66, 0x9e5fea2d,
                                        0x7527bac7, 0xebe5f17b, 0x3d0739f7, 0x8a5292ea, 0x6bfb5fb1, 0x1f8d5d08, 0x56033046, 0xfc7b6bab};

// `near_sine` for any finite x of at least 2^17 in size, by Payne and Hanek's reduction: of the bits of 2 / pi, the earlier
// ones only add whole turns. It is a function of its own, so that its loops stay out of the operator's.
CONVDROP_RARE double far_sine(double x, int quarters) {
    uint64_t size = bits_of(magnitude(x)), significand = (size & 0xfffffffffffff) | 0x10000000000000;
    int first = int(size >> 52) - 1075 - 2 + 64;
    // x * 2 / pi modulo 4, in 192 bits, from the lowest word up.
    uint32_t words[6];
    uint64_t carry = 0;
    for (int at = 5; at >= 0; --at) {
        const uint32_t* pair = kTwoOverPi + first / 32 + at;
        uint64_t word = uint32_t((uint64_t(pair[0]) << 32 | pair[1]) >> (32 - first % 32));
        uint64_t low = word * uint32_t(significand) + uint32_t(carry);
        words[at] = uint32_t(low), carry = (carry >> 32) + (low >> 32) + word * (significand >> 32);
    }
    uint32_t count = (words[0] + (1u << 29)) >> 30;
    double unit = 0x1p-30;
    Wide<double> fraction = {int32_t(words[0] - (count << 30)) * unit, 0};
    for (int at = 1; at < 6; ++at) {
        Wide<double> sum = exact_sum(fraction.high, words[at] * (unit *= 0x1p-32));
        fraction = {sum.high, sum.low + fraction.low};
    }
    using Q = QuarterTurn<double>;
    Wide<double> r = exact_product(fraction.high, Q::kHigh);
    r.low += fused(fraction.high, Q::kMiddle, fraction.low * Q::kHigh);
    double value = reduced_sine(r, count + quarters);
    return x < 0 && !quarters ? -value : value;
}

// Takes what `near_sine` gave. It is an operator apart, since its branch would keep that one from being vectorised.
template <class T>
CONVDROP_INLINE T mended_sine(T near_value, T x, T quarters) {
    if (!(magnitude(x) >= QuarterTurn<T>::kFar)) return near_value;
    return magnitude(x) < Format<T>::kInfinity ? T(far_sine(x, quarters != 0)) : not_a_number<T>();
}

// With the special values of C's atan2. Within an octant, atan(t) = pi / 4 + atan((t - 1) / (t + 1)) keeps the series short.
template <class T>
CONVDROP_INLINE T angle_of(T y, T x) {
    using Q = QuarterTurn<T>;
    bool steep = magnitude(y) > magnitude(x), leftwards = bits_of(x) != bits_of(magnitude(x));
    T small = steep ? magnitude(x) : magnitude(y), large = steep ? magnitude(y) : magnitude(x);
    T t = small == large ? (large == 0 ? T(0) : T(1)) : small / large;
    bool upper = t > T(0.4142135623730951);
    T u = upper ? (t - 1) / (t + 1) : t, z = u * u;
    T series = polynomial<sizeof(T) == 4 ? 8 : 20>(z, -1. / 3, 1. / 5, -1. / 7, 1. / 9, -1. / 11, 1. / 13, -1. / 15, 1. / 17, -1. / 19,
                                                   1. / 21, -1. / 23, 1. / 25, -1. / 27, 1. / 29, -1. / 31, 1. / 33, -1. / 35, 1. / 37,
                                                   -1. / 39, 1. / 41);
    T rest = fused(u * z, series, u), quarters = upper ? T(0.5) : T(0);
    quarters = steep ? 1 - quarters : quarters;
    quarters = leftwards ? 2 - quarters : quarters;
    return with_sign(magnitude(fused(quarters, Q::kHigh, fused(quarters, Q::kMiddle, steep == leftwards ? rest : -rest))), y);
}

}  // namespace convdrop

// Uniform and normal pairs from one Philox block, with no call into libm.
#pragma once
#include "philox.h"

namespace convdrop {

struct Pair {
    double even, odd;
};

// Two fractions in [0, 1), each of `bits` random bits.
CONVDROP_INLINE Pair uniform_pair(uint64_t seed, uint64_t call, uint64_t block, int bits) {
    auto state = philox(seed, call, block);
    double unit = 1.0 / double(int64_t(1) << bits);
    return {double(int64_t((state.word[0] << 32 | uint32_t(state.word[1])) >> (64 - bits))) * unit,
            double(int64_t((state.word[2] << 32 | uint32_t(state.word[3])) >> (64 - bits))) * unit};
}

// log(x) for 2^-53 <= x <= 1. With x = m / 2^k and m near 1, log(m) = 2 atanh((m - 1) / (m + 1)).
CONVDROP_INLINE double log_of_fraction(double x) {
    int halvings = 0;
    for (; x < 0.7071067811865476; x *= 2) ++halvings;
    double z = (x - 1) / (x + 1), series = 0;
    for (int n = 21; n >= 1; n -= 2) series = series * (z * z) + 1.0 / n;
    return 2 * z * series - halvings * 0.6931471805599453;
}

// The cosine and sine of a fraction of a full turn: Taylor series within an eighth of a turn of an axis.
CONVDROP_INLINE Pair point_on_circle(double turn) {
    int quarter = int(turn * 4 + 0.5);
    double angle = (turn * 4 - quarter) * 1.5707963267948966, square = angle * angle, cosine = 1, sine = 1;
    for (int n = 16; n >= 2; n -= 2) {
        cosine = 1 - cosine * square * (1.0 / (n * (n - 1)));
        sine = 1 - sine * square * (1.0 / (n * (n + 1)));
    }
    sine *= angle;
    Pair point = quarter & 1 ? Pair{-sine, cosine} : Pair{cosine, sine};
    return quarter & 2 ? Pair{-point.even, -point.odd} : point;
}

CONVDROP_INLINE Pair normal_pair(uint64_t seed, uint64_t call, uint64_t block) {
    Pair uniform = uniform_pair(seed, call, block, 53), point = point_on_circle(uniform.odd);
    double radius = square_root(0 - 2 * log_of_fraction(1 - uniform.even));
    return {radius * point.even, radius * point.odd};
}

}  // namespace convdrop

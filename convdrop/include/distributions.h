// Uniform and normal pairs from one Philox block, with no call into libm.
#pragma once
#include "philox.h"

namespace convdrop {

struct Pair {
    double even, odd;
};

// A whole number below 2^52. Not every instruction set converts vectors of 64-bit integers.
CONVDROP_INLINE double small_whole(uint64_t n) { return same_bits<double>(n | bits_of(0x1p52)) - 0x1p52; }

// A fraction in [0, 1), from the top `bits` of a block's two words, the first of which is the high half.
CONVDROP_INLINE double fraction_of(uint32_t high, uint32_t low, int bits) {
    uint64_t kept = (uint64_t(high) << 32 | low) >> (64 - bits) << (64 - bits);
    return small_whole(kept >> 32) * 0x1p-32 + small_whole(kept & 0xFFFFFFFFu) * 0x1p-64;
}

CONVDROP_INLINE Pair uniform_pair(uint64_t seed, uint64_t call, uint64_t block, int bits) {
    auto state = philox(seed, call, block);
    return {fraction_of(uint32_t(state.word[0]), uint32_t(state.word[1]), bits),
            fraction_of(uint32_t(state.word[2]), uint32_t(state.word[3]), bits)};
}

// log(x) for 2^-53 <= x <= 1. With x = m / 2^k and m near 1, log(m) = 2 atanh((m - 1) / (m + 1)).
CONVDROP_INLINE double log_of_fraction(double x) {
    // The fewest doublings that bring x to 1 / sqrt(2) or above.
    uint64_t halvings = (bits_of(0.7071067811865476) - bits_of(x) + ((uint64_t(1) << 52) - 1)) >> 52;
    double m = same_bits<double>(bits_of(x) + (halvings << 52)), z = (m - 1) / (m + 1), series = 0;
    for (int n = 21; n >= 1; n -= 2) series = series * (z * z) + 1.0 / n;
    return 2 * z * series - small_whole(halvings) * 0.6931471805599453;
}

CONVDROP_INLINE double normal_radius(double fraction) { return square_root(0 - 2 * log_of_fraction(1 - fraction)); }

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
    double radius = normal_radius(uniform.even);
    return {radius * point.even, radius * point.odd};
}

}  // namespace convdrop

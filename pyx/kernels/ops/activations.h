// The commonest transcendental operators in float32, on several vectors at once. Each is one chain of 30 to 60 dependent
// steps, which is more than a processor looks past, so the steps of independent vectors have to alternate in the code.
//
// include/ defines these functions. Where a step here differs, it gives the same bits for every float32, and says why.
#pragma once
#include "elementwise.h"
#include "ops/lanes.h"
#include "ops/sweep.h"

namespace convdrop {
namespace {

// A specialisation has the operator's `value` for a Pack.
template <template <class> class Operation>
struct Interleaved {};

template <template <class> class Operation, class = void>
constexpr bool kIsInterleaved = false;
template <template <class> class Operation>
constexpr bool kIsInterleaved<Operation, std::void_t<decltype(&Interleaved<Operation>::value)>> = true;

#ifndef CONVDROP_HAS_INTEGERS

// It has the arithmetic of a float, so that the branch-free parts of transcendental.h take it as their T.
struct Pack {
    using V = Vector<float>;
    static constexpr int kVectors = 4;
    V v[kVectors];

    Pack() = default;
    ALWAYS_INLINE Pack(float number) {
        UNROLLED_FOR (int i = 0; i < kVectors; ++i) v[i] = number - V{};
    }
};

// The volatile statement keeps the compiler from regrouping the steps by vector.
#define CONVDROP_ON_PACKS(name, operands, expression)       \
    CONVDROP_INLINE Pack name operands {                    \
        Pack result;                                        \
        UNROLLED_FOR (int i = 0; i < Pack::kVectors; ++i) { \
            Pack::V value = expression;                     \
            asm volatile("" : CONVDROP_IN_REGISTER(value)); \
            result.v[i] = value;                            \
        }                                                   \
        return result;                                      \
    }
#ifdef __x86_64__
#define CONVDROP_IN_REGISTER "+v"
#else
#define CONVDROP_IN_REGISTER "+w"
#endif

using Words = Vector<uint32_t>;
CONVDROP_ON_PACKS(operator+, (const Pack& a, const Pack& b), a.v[i] + b.v[i])
CONVDROP_ON_PACKS(operator-, (const Pack& a, const Pack& b), a.v[i] - b.v[i])
CONVDROP_ON_PACKS(operator*, (const Pack& a, const Pack& b), a.v[i] * b.v[i])
CONVDROP_ON_PACKS(operator/, (const Pack& a, const Pack& b), a.v[i] / b.v[i])
CONVDROP_ON_PACKS(fused, (const Pack& a, const Pack& b, const Pack& c), fma(a.v[i], b.v[i], c.v[i]))
CONVDROP_ON_PACKS(magnitude, (const Pack& a), Pack::V(Words(a.v[i]) & 0x7FFFFFFFu))
CONVDROP_ON_PACKS(minus_magnitude, (const Pack& a), Pack::V(Words(a.v[i]) | 0x80000000u))
CONVDROP_ON_PACKS(magnitude_with_sign, (const Pack& a, const Pack& of),
                  Pack::V((Words(a.v[i]) & 0x7FFFFFFFu) | (Words(of.v[i]) & 0x80000000u)))
// These two keep a NaN.
CONVDROP_ON_PACKS(at_most, (const Pack& a, float limit), min_or_second(limit - Pack::V{}, a.v[i]))
CONVDROP_ON_PACKS(at_least, (const Pack& a, float limit), max_or_second(limit - Pack::V{}, a.v[i]))
CONVDROP_ON_PACKS(if_below, (const Pack& x, float limit, const Pack& a, const Pack& b), x.v[i] < limit ? a.v[i] : b.v[i])

// Not pinned to a register, so that it folds into the `fused` that follows.
CONVDROP_INLINE Pack operator-(const Pack& a) {
    Pack result;
    UNROLLED_FOR (int i = 0; i < Pack::kVectors; ++i) result.v[i] = -a.v[i];
    return result;
}

constexpr float kRoundingShift = 1.5f * Format<float>::kUnit;

// `times_power_of_two`, and for a power that gives a normal number the product with `power_of_two`. Both round once.
#ifdef __AVX512F__
CONVDROP_ON_PACKS(scaled, (const Pack& x, const Pack& power), _mm512_maskz_scalef_ps(0xFFFF, x.v[i], power.v[i]))
CONVDROP_INLINE Pack scaled_in_range(const Pack& x, const Pack& power) { return scaled(x, power); }
#else
CONVDROP_ON_PACKS(scaled_in_range, (const Pack& x, const Pack& power),
                  x.v[i] * Pack::V(Words(power.v[i] + (Format<float>::kUnit + Format<float>::kBias)) << Format<float>::kFractionBits))
CONVDROP_INLINE Pack scaled(const Pack& x, const Pack& power) {
    const Pack half = fused(power, 0.5f, kRoundingShift) - kRoundingShift;
    return scaled_in_range(scaled_in_range(x, half), power - half);
}
#endif

// `exponential_parts`, for high + low within its limit.
constexpr float kExponentLimit = 110;
CONVDROP_INLINE Exponential<Pack> parts_within_limit(const Pack& high, const Pack& low = 0) {
    using F = Format<float>;
    const Pack power = fused(high, F::kLog2E, kRoundingShift) - kRoundingShift, r = fused(power, -F::kLn2, high);
    const Pack series = polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320), tail = r * r * series;
    const Pack slope = 1 + (r + tail);
    return {power, ordered_sum(r, fused(fused(power, -F::kLn2Rest, low), slope, tail))};
}

// `erfc_of_positive`, for an x below 11 whose square is within the limit.
CONVDROP_INLINE Pack erfc_within_limit(const Pack& x, const Wide<Pack>& minus_square) {
    const Pack ratio = x / (x + 3);
    const Exponential<Pack> decay = parts_within_limit(minus_square.high, minus_square.low);
    const Wide<Pack> mantissa = plus_one(decay.excess);
    const Wide<Pack> product = ordered_sum(mantissa.high, fused(mantissa.high, single_erfc_tail(fused(2, ratio, -1)), mantissa.low));
    // 1 is a multiple of the last place of 2 x, so `ordered_sum` is exact here, as `exact_sum` is.
    const Pack divisor = fused(2, x, 1);
    return scaled(rounded(quotient(product, Wide<Pack>{divisor, fused(2, x, 1 - divisor)})), decay.power);
}

template <>
struct Interleaved<Operator_exp> {
    CONVDROP_INLINE Pack value(const Pack& x) {
        const Exponential<Pack> parts = parts_within_limit(at_most(at_least(x, -kExponentLimit), kExponentLimit));
        return scaled(rounded(plus_one(parts.excess)), parts.power);
    }
};

template <>
struct Interleaved<Operator_sigmoid> {
    CONVDROP_INLINE Pack value(const Pack& x) {
        const Exponential<Pack> parts = parts_within_limit(at_least(minus_magnitude(x), -kExponentLimit));
        const Wide<Pack> mantissa = plus_one(parts.excess);
        const Pack power = at_least(parts.power, -70);
        const Wide<Pack> divisor = plus_one(Wide<Pack>{scaled_in_range(mantissa.high, power), scaled_in_range(mantissa.low, power)});
        const Wide<Pack> dividend = {if_below(x, 0, mantissa.high, 1), if_below(x, 0, mantissa.low, 0)};
        return scaled(rounded(quotient(dividend, divisor)), if_below(x, 0, parts.power, 0));
    }
};

template <>
struct Interleaved<Operator_tanh> {
    CONVDROP_INLINE Pack value(const Pack& x) {
        const Exponential<Pack> parts = parts_within_limit(at_least(-2 * magnitude(x), -50));
        const Pack scale = scaled_in_range(1, parts.power);
        const Wide<Pack> whole = ordered_sum(Pack(-1), scale), sum = ordered_sum(whole.high, scale * parts.excess.high);
        const Wide<Pack> m = {sum.high, sum.low + fused(scale, parts.excess.low, whole.low)}, divisor = ordered_sum(Pack(2), m.high);
        return magnitude_with_sign(rounded(quotient(m, Wide<Pack>{divisor.high, divisor.low + m.low})), x);
    }
};

template <>
struct Interleaved<Operator_erf> {
    CONVDROP_INLINE Pack value(const Pack& x) {
        // From 4 on, erfc is lost in the subtraction from 1.
        const Pack size = at_most(magnitude(x), 4), square = size * size;
        const Pack far = magnitude_with_sign(1 - erfc_within_limit(size, {-square, fused(-size, size, square)}), x);
        return if_below(size, 1, fused(x, single_erf_near_zero(square), x), far);
    }
};

template <>
struct Interleaved<Operator_gelu> {
    CONVDROP_INLINE Pack value(const Pack& x) {
        // From 14.75 on, the tail underflows to 0. So one bound stands for those on the argument and on its square.
        const Pack size = at_most(magnitude(x), 14.75f), minus_half = -0.5f * size, minus_square = minus_half * size;
        const Pack tail = 0.5f * erfc_within_limit(size * 0.7071067811865476f, {minus_square, fused(minus_half, size, -minus_square)});
        return at_least(x, -kSaturated) * if_below(x, 0, tail, 1 - tail);
    }
};

template <>
struct Interleaved<Operator_gelu_tanh> {
    CONVDROP_INLINE Pack value(const Pack& x) {
        const Pack gate = Interleaved<Operator_sigmoid>::value(x * fused(x * x, 0.07135481627260025f, 1.5957691216057308f));
        return at_least(x, -kSaturated) * gate;
    }
};

// A sweep of one operand, a Pack at a time. The last group repeats a block, which is harmless: all loads come first.
template <class Function>
void interleaved_sweep(const Sweep& sweep) {
    constexpr int kPerBlock = kShortestRow / kLanes<float>, kBlocks = Pack::kVectors / kPerBlock;
    const int64_t count = sweep.count, out_step = sweep.step[0], step = sweep.step[1];
    int64_t left = count * sweep.rows, in_row = count;
    char* out = sweep.at[0];
    const char* from = sweep.at[1];
    while (left) {
        Pack x;
        char* to[kBlocks];
        UNROLLED_FOR (int block = 0; block < kBlocks; ++block) {
            UNROLLED_FOR (int v = 0; v < kPerBlock; ++v) x.v[block * kPerBlock + v] = load<Pack::V>(from + v * kVectorBytes);
            to[block] = out;
            if (left <= 1) {
                left = 0;
                continue;
            }
            --left, out += out_step, from += step;
            if (--in_row) continue;
            in_row = count, out += sweep.row_step[0] - count * out_step, from += sweep.row_step[1] - count * step;
        }
        const Pack y = Function::value(x);
        UNROLLED_FOR (int v = 0; v < Pack::kVectors; ++v) store(to[v / kPerBlock] + v % kPerBlock * kVectorBytes, y.v[v]);
    }
}

#else

template <class Function>
void interleaved_sweep(const Sweep& sweep);

#endif

}  // namespace
}  // namespace convdrop

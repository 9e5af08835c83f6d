// Normalisation and its gradients in one launch each, with the bits of the operators in convdrop/_ops/normalize.py.
// A team measures a row, and then reads it again, mostly from the cache.
#pragma once
#include "elementwise.h"
#include "ops/sum_pairs.cu"

namespace convdrop {

constexpr int kRowLoads = sizeof(T) == 4 ? 8 : 4;  // in flight, for each thread

struct Moments {
    T mean, squares, scale;
};

template <class Row>
CONVDROP_INLINE Moments measured(const Row& row, T eps) {
    const T count = count_as<T>(row.count), mean = mean_of(row, row.template sum<kRowLoads>([](T x) { return x; }) / count);
    const T squares = row.template sum<kRowLoads>([mean](T x) { return Operator_centered_square<T>::value(x, mean); });
    if (squares_fit(kRescaleCubes, squares, eps, count)) return {mean, squares, 1};
    const Rescaled<T> found = rescaled_squares(row, mean, squares, eps);
    return {mean, found.squares, found.scale};
}

struct StandardizeParameters {
    enum { kX, kOut, kWeight, kBias, kMean, kSquares, kRescale, kOperands };
    double weight, bias, eps;
    RowOperands<kOperands> operands;  // the moments may be null, and so may the weight and bias, for which the numbers then stand
};

// Requires: `out` lies apart from the other operands.
template <class Team>
CONVDROP_INLINE void standardize(const TeamRow<Team, StandardizeParameters::kOperands>& row, const StandardizeParameters& p) {
    using P = StandardizeParameters;
    const T count = count_as<T>(row.count), eps = T(p.eps);
    const Moments found = measured(row, eps);
    if (row.has(P::kMean) && Team::member() == 0) {
        row.element(P::kMean) = found.mean;
        row.element(P::kSquares) = found.squares;
        row.element(P::kRescale) = found.scale;
    }
    const T inverse = Operator_inverse_deviation<T>::value(found.squares, count, eps, found.scale);
    row.template fill<P::kOut>([&](const auto& index) {
        const T weight = row.has(P::kWeight) ? row.element(P::kWeight, index) : T(p.weight);
        const T bias = row.has(P::kBias) ? row.element(P::kBias, index) : T(p.bias);
        return Operator_normalize_weighted<T>::value(row.element(P::kX, index), found.mean, inverse, weight, found.scale, bias);
    });
}
CONVDROP_BY_TEAMS(standardize, StandardizeParameters)

// What an input's gradient gains through the moments: `shift`, and `slope` times the centered input.
struct ThroughMoments {
    T shift, slope;
};

// `totals` are the row's sums of the cotangent and of its centered product, each times its scale.
CONVDROP_INLINE ThroughMoments through_moments(Sums<2> totals, T count, T inverse, T rescale) {
    return {totals.at[0] / -count * rescale, totals.at[1] / -count * rescale * (inverse * inverse)};
}

struct StandardizeBackwardParameters {
    enum { kX, kByInput, kWeight, kCotangent, kMean, kSquares, kRescale, kByWeight, kByBias, kOperands };
    double eps;
    // All but `x` and the cotangent may be null. The gradients of the weight and bias are for each part of each row.
    RowOperands<kOperands> operands;
    RowNest<kOperands> part, parts;  // a part is the elements of a row that share a weight
};

// Requires: the gradients lie apart from the other operands; unless a part is one element, a row has at most one chunk of parts;
// a warp measures only a row of one chunk.
template <class Team>
CONVDROP_INLINE void standardize_backward(const TeamRow<Team, StandardizeBackwardParameters::kOperands>& row,
                                          const StandardizeBackwardParameters& p) {
    using P = StandardizeBackwardParameters;
    const Moments found = row.has(P::kMean) ? Moments{row.element(P::kMean), row.element(P::kSquares), row.element(P::kRescale)}
                                            : measured(row, T(p.eps));
    const T count = count_as<T>(row.count), mean = found.mean, rescale = found.scale;
    const T inverse = Operator_inverse_deviation<T>::value(found.squares, count, T(p.eps), rescale);
    auto scale = [&](int64_t offset) { return row.has(P::kWeight) ? inverse * row.element(P::kWeight, offset) : inverse; };
    auto terms = [&](int64_t of_cotangent, int64_t of_x) {
        const T c = row.element(P::kCotangent, of_cotangent);
        return Sums<2>{{c, Operator_centered_product<T>::value(c, row.element(P::kX, of_x), mean, rescale)}};
    };
    // From a part's two sums to its terms in the row's.
    auto weighted = [&](const auto& part, Sums<2> sums, bool stores) {
        if (stores && row.has(P::kByBias)) row.element(P::kByBias, p.parts.offset(part, P::kByBias)) = sums.at[0];
        if (stores && row.has(P::kByWeight)) row.element(P::kByWeight, p.parts.offset(part, P::kByWeight)) = sums.at[1] * inverse;
        const T factor = scale(p.parts.offset(part, P::kWeight));
        return Sums<2>{{sums.at[0] * factor, sums.at[1] * factor}};
    };

    Sums<2> totals{};
    if (p.part.count == 1 && p.parts.count > 1) {
        totals = Team::template sums<2, 1>(p.parts.count, [&](int i) {
            const auto part = p.parts.index(i);
            const Sums<2> own = terms(p.parts.offset(part, P::kCotangent), p.parts.offset(part, P::kX));
            return weighted(part, {{T(0) + own.at[0], T(0) + own.at[1]}}, true);
        });
    } else {
        ROLLED_FOR (int i = 0; i < p.parts.count; ++i) {
            const auto part = p.parts.index(i);
            const int64_t of_cotangent = p.parts.offset(part, P::kCotangent), of_x = p.parts.offset(part, P::kX);
            const Sums<2> sums = Team::template sums<2, kRowLoads / 2>(p.part.count, [&](int j) {
                const auto index = p.part.index(j);
                return terms(of_cotangent + p.part.offset(index, P::kCotangent), of_x + p.part.offset(index, P::kX));
            });
            const Sums<2> own = weighted(part, sums, Team::member() == 0);
            // One part is not summed at all, which shows in the sign of a zero. Each warp holds all the lanes of several.
            if (p.parts.count == 1) totals = own;
            else if (i % 32 == threadIdx.x % 32) totals = {{totals.at[0] + own.at[0], totals.at[1] + own.at[1]}};
        }
        if (p.parts.count > 1) totals = {{folded(totals.at[0]), folded(totals.at[1])}};
    }
    if (!row.has(P::kByInput)) return;
    const ThroughMoments gain = through_moments(totals, count, inverse, rescale);
    row.template fill<P::kByInput>([&](const auto& index) {
        const T c = row.element(P::kCotangent, index), x = row.element(P::kX, index);
        return Operator_normalize_backward<T>::value(c, scale(p.operands.row.offset(index, P::kWeight)) * rescale, x, mean, gain.slope,
                                                     gain.shift, rescale);
    });
}
CONVDROP_BY_TEAMS(standardize_backward, StandardizeBackwardParameters)

struct ChannelGradientsParameters {
    enum { kPlainChunks, kCenteredChunks, kWeight, kSquares, kRescale, kByWeight, kByBias, kFactors, kOperands };
    double count, eps;
    RowOperands<kOperands> operands;  // the weight and the gradients may be null
};

// Batch norm's gradients, from chunks that the whole device has summed. The factors are the scale, slope and shift of the
// operator normalize_backward. Requires: they are a dense [3][channels], and all results lie apart from the other operands.
CONVDROP_INLINE void channel_gradients(const TeamRow<WarpTeam, ChannelGradientsParameters::kOperands>& row,
                                       const ChannelGradientsParameters& p) {
    using P = ChannelGradientsParameters;
    const Sums<2> sums = merged_pair(row);
    if (WarpTeam::member() != 0) return;
    const T count = T(p.count), rescale = row.element(P::kRescale);
    const T inverse = Operator_inverse_deviation<T>::value(row.element(P::kSquares), count, T(p.eps), rescale);
    const T scale = row.has(P::kWeight) ? inverse * row.element(P::kWeight) : inverse;
    const ThroughMoments gain = through_moments({{sums.at[0] * scale, sums.at[1] * scale}}, count, inverse, rescale);
    if (row.has(P::kByBias)) row.element(P::kByBias) = sums.at[0];
    if (row.has(P::kByWeight)) row.element(P::kByWeight) = sums.at[1] * inverse;
    const int64_t channels = p.operands.rows.count;
    row.element(P::kFactors) = scale * rescale;
    row.element(P::kFactors, channels) = gain.slope;
    row.element(P::kFactors, 2 * channels) = gain.shift;
}
CONVDROP_BY_TEAM(channel_gradients_by_warp, channel_gradients, ChannelGradientsParameters, WarpTeam)

struct NormalizeBackwardParameters {
    enum { kX, kByInput, kCotangent, kMean, kScale, kByScale, kByShift, kOperands };
    RowOperands<kOperands> operands;  // the gradients may be null
};

// The gradients of the operator normalize, whose moments are given. Requires: they lie apart from the other operands.
template <class Team>
CONVDROP_INLINE void normalize_backward(const TeamRow<Team, NormalizeBackwardParameters::kOperands>& row,
                                        const NormalizeBackwardParameters& p) {
    using P = NormalizeBackwardParameters;
    const T mean = row.element(P::kMean), scale = row.element(P::kScale);
    const Sums<2> sums = Team::template sums<2, kRowLoads / 2>(row.count, [&](int i) {
        const auto index = p.operands.row.index(i);
        const T c = row.element(P::kCotangent, index);
        return Sums<2>{{c, Operator_centered_product<T>::value(c, row.element(P::kX, index), mean, 1)}};
    });
    if (Team::member() == 0 && row.has(P::kByShift)) row.element(P::kByShift) = sums.at[0];
    if (Team::member() == 0 && row.has(P::kByScale)) row.element(P::kByScale) = sums.at[1];
    if (row.has(P::kByInput))
        row.template fill<P::kByInput>([&](const auto& index) { return row.element(P::kCotangent, index) * scale; });
}
CONVDROP_BY_TEAMS(normalize_backward, NormalizeBackwardParameters)

}  // namespace convdrop

// docs/numerics.md as scalar loops. It shares no code with the library and is never tuned.
// Arrays are dense and row-major, with three spatial axes.
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

using Index = std::int64_t;

struct Shape {
    Index batch, groups, in_channels, out_channels;  // channels of one group
    Index input[3], output[3], kernel[3], stride[3], padding[3], dilation[3];
};

static Index volume(const Index size[3]) { return size[0] * size[1] * size[2]; }

static Index coordinate(Index flat, const Index size[3], int axis) {
    for (int inner = 2; inner > axis; --inner) flat /= size[inner];
    return flat % size[axis];
}

constexpr Index kPadding = -1, kBetweenStrides = -2;

static Index input_position(const Shape& s, Index position, Index tap) {
    Index flat = 0;
    for (int a = 0; a < 3; ++a) {
        Index i = coordinate(position, s.output, a) * s.stride[a] + coordinate(tap, s.kernel, a) * s.dilation[a] - s.padding[a];
        if (i < 0 || i >= s.input[a]) return kPadding;
        flat = flat * s.input[a] + i;
    }
    return flat;
}

static Index output_position(const Shape& s, Index position, Index tap) {
    Index flat = 0;
    bool inside = true;
    for (int a = 0; a < 3; ++a) {
        Index scaled = coordinate(position, s.input, a) + s.padding[a] - coordinate(tap, s.kernel, a) * s.dilation[a];
        if (scaled % s.stride[a] != 0) return kBetweenStrides;
        Index p = scaled / s.stride[a];
        inside = inside && p >= 0 && p < s.output[a];
        flat = flat * s.output[a] + p;
    }
    return inside ? flat : kPadding;
}

template <class T>
static T merge(std::vector<T> sums) {
    while (sums.size() > 1) {
        std::vector<T> next;
        for (size_t i = 0; i < sums.size(); i += 2) next.push_back(i + 1 < sums.size() ? sums[i] + sums[i + 1] : sums[i]);
        sums = next;
    }
    return sums.empty() ? T(0) : sums[0];
}

constexpr Index kLongestChain = 65536;

// One output, from factors(tap, channel) at the given taps.
template <class T, class Factors>
static T reduce(const std::vector<Index>& taps, Index channels, bool descending, Factors factors) {
    std::vector<T> sums;
    Index count = taps.size();
    if (count * channels <= kLongestChain) {
        sums.push_back(0);
        for (Index t : taps)
            for (Index c = 0; c < channels; ++c) sums[0] = std::fma(factors(t, c).first, factors(t, c).second, sums[0]);
    } else {
        for (Index c = 0; c < channels; ++c)
            for (Index i = 0; i < count; ++i) {
                if ((c * count + i) % 512 == 0) sums.push_back(0);
                auto [value, weight] = factors(taps[descending ? count - 1 - i : i], c);
                sums.back() = std::fma(value, weight, sums.back());
            }
    }
    return merge(sums) + T(0);
}

template <class T>
static void forward(const Shape& s, const T* x, const T* w, T* y) {
    Index C = s.in_channels, O = s.out_channels, inputs = volume(s.input), outputs = volume(s.output), taps = volume(s.kernel);
    for (Index p = 0; p < outputs; ++p) {
        std::vector<Index> source, used;
        for (Index t = 0; t < taps; ++t) source.push_back(input_position(s, p, t)), used.push_back(t);
        for (Index n = 0; n < s.batch; ++n)
            for (Index group = 0; group < s.groups; ++group)
                for (Index o = 0; o < O; ++o)
                    y[((n * s.groups + group) * O + o) * outputs + p] = reduce<T>(used, C, false, [&](Index t, Index c) {
                        T value = source[t] == kPadding ? T(0) : x[((n * s.groups + group) * C + c) * inputs + source[t]];
                        return std::pair(value, w[((group * O + o) * C + c) * taps + t]);
                    });
    }
}

template <class T>
static void input_grad(const Shape& s, const T* g, const T* w, T* dx) {
    Index C = s.in_channels, O = s.out_channels, inputs = volume(s.input), outputs = volume(s.output), taps = volume(s.kernel);
    for (Index i = 0; i < inputs; ++i) {
        std::vector<Index> source, used;
        for (Index t = 0; t < taps; ++t) {
            source.push_back(output_position(s, i, t));
            if (source[t] != kBetweenStrides) used.push_back(t);
        }
        for (Index n = 0; n < s.batch; ++n)
            for (Index group = 0; group < s.groups; ++group)
                for (Index c = 0; c < C; ++c)
                    dx[((n * s.groups + group) * C + c) * inputs + i] = reduce<T>(used, O, true, [&](Index t, Index o) {
                        T value = source[t] == kPadding ? T(0) : g[((n * s.groups + group) * O + o) * outputs + source[t]];
                        return std::pair(value, w[((group * O + o) * C + c) * taps + t]);
                    });
    }
}

template <class T>
static void weight_grad(const Shape& s, const T* x, const T* g, T* dw) {
    Index C = s.in_channels, O = s.out_channels, inputs = volume(s.input), outputs = volume(s.output), taps = volume(s.kernel);
    for (Index t = 0; t < taps; ++t) {
        std::vector<Index> source;
        for (Index p = 0; p < outputs; ++p) source.push_back(input_position(s, p, t));
        for (Index group = 0; group < s.groups; ++group)
            for (Index o = 0; o < O; ++o)
                for (Index c = 0; c < C; ++c) {
                    std::vector<T> sums;
                    for (Index n = 0; n < s.batch; ++n)
                        for (Index p = 0; p < outputs; ++p) {
                            if ((n * outputs + p) % 512 == 0) sums.push_back(0);
                            T value = source[p] == kPadding ? T(0) : x[((n * s.groups + group) * C + c) * inputs + source[p]];
                            sums.back() = std::fma(value, g[((n * s.groups + group) * O + o) * outputs + p], sums.back());
                        }
                    dw[((group * O + o) * C + c) * taps + t] = merge(sums) + T(0);
                }
    }
}

template <class T>
static void sum_rows(Index rows, Index length, const T* x, T* out) {
    for (Index row = 0; row < rows; ++row) {
        std::vector<T> sums;
        for (Index start = 0; start < length; start += 4096) {
            T lanes[32] = {};
            for (Index i = start; i < length && i < start + 4096; ++i) lanes[i % 32] += x[row * length + i];
            for (int half = 16; half > 0; half /= 2)
                for (int j = 0; j < half; ++j) lanes[j] += lanes[j + half];
            sums.push_back(lanes[0]);
        }
        out[row] = merge(sums);
    }
}

#define EXPORT(T, suffix)                                                                                                \
    extern "C" void forward_##suffix(const Shape* s, const T* a, const T* b, T* out) { forward(*s, a, b, out); }         \
    extern "C" void input_grad_##suffix(const Shape* s, const T* a, const T* b, T* out) { input_grad(*s, a, b, out); }   \
    extern "C" void weight_grad_##suffix(const Shape* s, const T* a, const T* b, T* out) { weight_grad(*s, a, b, out); } \
    extern "C" void sum_rows_##suffix(Index rows, Index length, const T* x, T* out) { sum_rows(rows, length, x, out); }
EXPORT(float, float32)
EXPORT(double, float64)

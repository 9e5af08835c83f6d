// Finishes sums that lie in memory with channels last: the tiles that packed.h leaves in L1, or another kernel's outputs in place.
//
// Preconditions: see Unfinished. There is at least one pixel, and its channels are dense.
#pragma once
#include "conv/finish.h"
#include "conv/igemm_kernels.h"
#include "conv/tiles.h"

namespace convdrop {
namespace {

// Some pixels' sums for a range of channels, and where they go. Offsets along the channels count bytes.
struct Unfinished {
    const char *sums, *bias;
    char* out;
    const Point* points;
    int64_t count, sums_pitch;
    int64_t bias_varies;  // -1 if the bias is dense along the channels, or 0 if it is one vector for them all
    int64_t first_channel, channel_bytes;
    int64_t next_out;     // from each of these outputs to one that is worth prefetching
    bool has_whole_sums;  // the last vector of each pixel may be read as a whole
};

template <class T, bool Normalizes, bool AddsResidual, int Kind>
struct ColumnLoop {
    template <bool Whole>
    CONVDROP_INLINE void column(const Epilogue& epilogue, const Unfinished& tile, int64_t at, Stages<T>& stages, Part<T, Whole> part) {
        const Vector<T> bias = load<Vector<T>>(tile.bias + (at & tile.bias_varies));
        const int64_t residual = epilogue.residual, next_out = tile.next_out, pitch = tile.sums_pitch;
        if constexpr (Normalizes) stages.load_affine(epilogue, tile.first_channel + at, part);
        const char* sums = tile.sums + at;
        char* out = tile.out + at;
        const Point *point = tile.points, *end = point + tile.count;
        do {
            char* to = out + point->out;
            Vector<T> value = with_bias(tile.has_whole_sums ? load<Vector<T>>(sums) : part.read(sums), bias);
            if constexpr (Normalizes) value = stages.normalized(value);
            if constexpr (AddsResidual) value += part.read(to + residual), prefetch_line<2>(to + residual, next_out);
            prefetch_to_write(to, next_out);
            part.write(to, stages.template activated<Kind>(value));
        } while (sums += pitch, ++point != end);
    }

    static void run(const Epilogue& epilogue, const Unfinished& tile) {
        constexpr int64_t kBytes = sizeof(Vector<T>);
        const int64_t bytes = tile.channel_bytes;
        Stages<T> stages;
        stages.load_limits(epilogue);
        int64_t at = 0;
        for (; at + kBytes <= bytes; at += kBytes) column(epilogue, tile, at, stages, Part<T, true>{});
        if constexpr (kLanes<T> > 1)
            if (at < bytes) column(epilogue, tile, at, stages, Part<T, false>{bytes - at});
    }
};

using FinishLoop = void (*)(const Epilogue&, const Unfinished&);
constexpr double kZeroBias[kWidestVector / sizeof(double)] = {};

template <class T, int... Index>
FinishLoop finish_loop(const Epilogue& epilogue, std::integer_sequence<int, Index...>) {
    static constexpr FinishLoop kLoops[] = {ColumnLoop<T, Index % 2, Index / 2 % 2, Index / 4>::run...};
    return kLoops[epilogue.normalizes + 2 * epilogue.adds_residual + 4 * epilogue.activation];
}

template <class T>
FinishLoop finish_loop(const Epilogue& epilogue) {
    return finish_loop<T>(epilogue, std::make_integer_sequence<int, 4 * kActivations>{});
}

// A biased sum is never -0, so adding a zero bias to it changes nothing.
template <class T>
void finish_in_place(const Epilogue& epilogue, char* out, int64_t pixels, int64_t pitch, int64_t first_channel, int64_t channels) {
    constexpr int kPixels = 8;
    Point points[kPixels];
    for (int p = 0; p < kPixels; ++p) points[p].out = p * pitch;
    Unfinished part = {out, reinterpret_cast<const char*>(kZeroBias), out, points, 0, pitch, 0};
    part.first_channel = first_channel * sizeof(T), part.channel_bytes = channels * sizeof(T), part.next_out = kPixels * pitch;
    for (const FinishLoop finish = finish_loop<T>(epilogue); pixels > 0; pixels -= kPixels) {
        part.count = smaller(pixels, kPixels);
        finish(epilogue, part);
        part.sums = part.out += kPixels * pitch;
    }
}

}  // namespace
}  // namespace convdrop

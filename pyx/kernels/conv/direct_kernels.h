// What the Cython modules may ask of the direct convolution kernel.
#pragma once
#include "kernels.h"

namespace convdrop {

constexpr int kMaxDirectOutChannels = 4;

// Some rows of one group of one sample, for direct.h. Output (y, x) meets tap (h, w) at the source's
// row y + h - top and column x + first_tap + w * tap_step. Rows are dense, and so are the taps of each weight.
struct Band {
    const char *source, *weight, *bias;
    char* out;
    int64_t source_row, source_channel, out_row, out_channel, weight_channel, weight_out, bias_out;
    int64_t next_source, next_out;  // how far ahead to prefetch
    int64_t channels, source_rows, source_width, out_width, first_row, end_row;
    int64_t top, first_tap, tap_step;
    int taps, out_channels;
};

struct DirectKernels {
    void (*direct)(const Band* band);  // only with mask registers
};

}  // namespace convdrop

// What the Cython modules may ask of Philox.
#pragma once
#include "kernels.h"

namespace convdrop {

struct PhiloxStream {
    uint64_t seed, call;
    uint32_t threshold;
    double scale;
};

struct RandomKernels {
    void (*random_words)(uint32_t* words, uint64_t first, int64_t count, const PhiloxStream* stream);
    void (*random_block)(uint32_t* words, uint64_t block, const PhiloxStream* stream);
    void (*dropout_run)(char* out, const char* x, uint64_t first, int64_t count, const PhiloxStream* stream);
    void (*dropout_select)(char* out, const char* x, const char* words, const Loop* loops, const PhiloxStream* stream);
    void (*draw)(char* out, int64_t first, int64_t count, bool normal, const PhiloxStream* stream);
};

}  // namespace convdrop

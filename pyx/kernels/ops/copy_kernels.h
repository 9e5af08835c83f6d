// What the Cython modules may ask of the kernels that move elements.
#pragma once
#include "kernels.h"

namespace convdrop {

struct CopyKernels {
    Elementwise pack, copy;                    // in a transpose, `pack` walks the source in order and `copy` the destination
    Elementwise gather, scatter, scatter_add;  // `b` holds offsets in elements, into `a` for the first and into `out` otherwise
    bool (*all_finite)(const char* values, int64_t bytes);  // for floats
};

}  // namespace convdrop

// What the Cython modules may ask of the pooling kernels. Bytes have none.
#pragma once
#include "kernels.h"
#include "pooling.h"

namespace convdrop {

// A box of a pooling's targets, on three spatial axes. Each pointer is to position (0, 0, 0), which need not exist.
// The targets lie apart from the sources.
struct Pool {
    char* data[3];  // the targets, the sources, and the marks or null
    int64_t stride[3][3];
    const Range* ranges[3];
    int64_t first[3], count[3], step[3];
    int64_t pitch[3];  // what one position on each axis adds to a mark
    int mode;
    int64_t plane_bytes;  // the dense planes at each position: one element, or at least 64 bytes
};

struct PoolKernels {
    void (*pool)(const Pool* pool);
};

}  // namespace convdrop

// What a compiled kernel and the stand-in driver know of each other.
#pragma once
#include <stddef.h>
#include <stdint.h>

struct uint3 {
    unsigned x, y, z;
};

namespace hostcuda {

struct Kernel {
    void (*run)(const char* parameters);
    void (*touch_shared)();  // makes the loader allocate the calling thread's copy of the module's shared memory
    size_t parameter_bytes;
    unsigned most_threads;
    bool flushes_subnormals;
};

// The CUDA thread that is running. Only one does at a time.
struct Thread {
    uint3 index, block, block_size, grid_size;
    int lane;
    char* dynamic_shared;
};

}  // namespace hostcuda

#pragma GCC visibility push(default)
extern "C" {
extern hostcuda::Thread hostcuda_thread;
void hostcuda_barrier();
void hostcuda_yield();
uint64_t hostcuda_shuffle(unsigned mask, uint64_t value, int source_lane);
}
#pragma GCC visibility pop

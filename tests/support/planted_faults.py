"""Runs one faulty kernel through PyCUDA, and prints whether its result is right. test_cuda_stand_in.py uses it."""

import sys

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401
from pycuda import driver, gpuarray
from pycuda.compiler import SourceModule

SOURCE = """
__global__ void sound(float* x) {
    __shared__ float copy[64];
    copy[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = copy[63 - threadIdx.x];
}
__global__ void missing_barrier(float* x) {
    __shared__ float copy[64];
    copy[threadIdx.x] = x[threadIdx.x];
    x[threadIdx.x] = copy[63 - threadIdx.x];
}
// Right as long as thread 0 runs first.
__global__ void lucky_missing_barrier(float* x) {
    __shared__ float last;
    if (threadIdx.x == 0) last = 63;
    x[threadIdx.x] = last - threadIdx.x;
}
__global__ void divergent_barrier(float* x) {
    if (threadIdx.x) __syncthreads();
}
__global__ void overrun(float* x) { x[threadIdx.x + 1] = 0; }
__global__ void underrun(float* x) { x[int(threadIdx.x) - 1] = 0; }
__global__ void shared_overrun(float* x) {
    __shared__ float copy[64];
    float* volatile unchecked = copy;
    unchecked[threadIdx.x + 1] = 0;
}
__global__ void misaligned(float* x) { *(float4*)(x + 1) = make_float4(0, 0, 0, 0); }
"""

if __name__ == "__main__":
    values = np.arange(64, dtype=np.float32)
    x = gpuarray.to_gpu(values)
    SourceModule(SOURCE).get_function(sys.argv[1])(x, block=(64, 1, 1))
    driver.Context.synchronize()
    print("right" if np.array_equal(x.get(), values[::-1]) else "wrong")

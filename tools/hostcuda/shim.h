// Lets g++ compile CUDA C++. compiler.py puts it before every source.
#pragma once
#include <math.h>
#include <string.h>

#include <type_traits>

#include "launch.h"

#define __CUDACC__ 1
#define __CUDA_ARCH__ HOSTCUDA_ARCH

// compiler.py finds the kernels by these two.
#ifndef HOSTCUDA_KEEP_MARKERS
#define __global__
#define __launch_bounds__(...)
#endif
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))

#ifdef __SANITIZE_ADDRESS__
#define __shared__ static  // ASan puts red zones around statics only
#else
#define __shared__ static thread_local  // gathers them in one segment, which the driver fills with NaNs for each block
#endif

static const uint3 &threadIdx = hostcuda_thread.index, &blockIdx = hostcuda_thread.block;
static const uint3 &blockDim = hostcuda_thread.block_size, &gridDim = hostcuda_thread.grid_size;
constexpr int warpSize = 32;

#define HOSTCUDA_VECTORS(name, T)                              \
    struct __align__(2 * sizeof(T)) name##2 { T x, y; };       \
    struct __align__(16) name##4 { T x, y, z, w; };            \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
HOSTCUDA_VECTORS(float, float)
HOSTCUDA_VECTORS(double, double)
HOSTCUDA_VECTORS(int, int)
HOSTCUDA_VECTORS(uint, unsigned)

namespace hostcuda {

template <class To, class From>
To same_bits(From from) {
    To to{};
    memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

// A launch packs the arguments at their natural alignment.
template <class T>
constexpr size_t aligned_for(size_t offset) {
    return (offset + alignof(T) - 1) / alignof(T) * alignof(T);
}

template <class... Parameters>
constexpr size_t parameter_bytes(void (*)(Parameters...)) {
    size_t end = 0;
    ((end = aligned_for<Parameters>(end) + sizeof(Parameters)), ...);
    return end;
}

template <size_t Offset, class... Parameters>
struct Unpack {
    template <class Function, class... Arguments>
    static void call(Function function, const char*, const Arguments&... arguments) {
        function(arguments...);
    }
};

template <size_t Offset, class Next, class... Rest>
struct Unpack<Offset, Next, Rest...> {
    template <class Function, class... Arguments>
    static void call(Function function, const char* packed, const Arguments&... arguments) {
        constexpr size_t start = aligned_for<Next>(Offset);
        Unpack<start + sizeof(Next), Rest...>::call(function, packed, arguments..., *(const std::decay_t<Next>*)(packed + start));
    }
};

template <class... Parameters>
void call(void (*kernel)(Parameters...), const char* packed) {
    Unpack<0, Parameters...>::call(kernel, packed);
}

// Lets every other thread read its operands before this one stores, and store before this one reads again.
template <class Target, class Value>
void store_in_step(Target& target, Value value) {
    hostcuda_yield();
    target = value;
    hostcuda_yield();
}

static void touch_shared() {
    static thread_local volatile char anchor;
    anchor = 0;
}

}  // namespace hostcuda

#define HOSTCUDA_EXPORT(name, most_threads, flushes_subnormals)                                                                        \
    extern "C" __attribute__((visibility("default")))                                                                                  \
    const hostcuda::Kernel hostcuda_kernel_##name = {[](const char* packed) { hostcuda::call(name, packed); }, hostcuda::touch_shared, \
                                                     hostcuda::parameter_bytes(name), most_threads, flushes_subnormals};

inline void __syncthreads() { hostcuda_barrier(); }
inline void __syncwarp(unsigned mask = ~0u) { hostcuda_shuffle(mask, 0, hostcuda_thread.lane); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
    return hostcuda::same_bits<T>(hostcuda_shuffle(mask, hostcuda::same_bits<uint64_t>(value), lane % warpSize));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, hostcuda_thread.lane ^ bits);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance) {
    int lane = hostcuda_thread.lane;
    return __shfl_sync(mask, value, lane + distance < warpSize ? lane + distance : lane);
}

// Threads take turns, so a plain update is atomic.
template <class T, class U>
T atomicAdd(T* address, U value) {
    T old = *address;
    *address = old + value;
    return old;
}

template <class T>
T __ldg(const T* address) {
    return *address;
}
template <class A, class B>
auto min(A a, B b) {
    return b < a || a != a ? b : a;
}
template <class A, class B>
auto max(A a, B b) {
    return b > a || a != a ? b : a;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline float __int_as_float(int bits) { return hostcuda::same_bits<float>(bits); }
inline float __uint_as_float(unsigned bits) { return hostcuda::same_bits<float>(bits); }
inline int __float_as_int(float value) { return hostcuda::same_bits<int>(value); }
inline unsigned __float_as_uint(float value) { return hostcuda::same_bits<unsigned>(value); }
inline double __longlong_as_double(long long bits) { return hostcuda::same_bits<double>(bits); }
inline long long __double_as_longlong(double value) { return hostcuda::same_bits<long long>(value); }
inline void sincos(float angle, float* sine, float* cosine) { sincosf(angle, sine, cosine); }  // for PyCUDA's headers

// The running processor: its maker and its floating-point mode.
#pragma once
#include <fenv.h>

#include "kernels.h"

namespace convdrop {

static inline bool is_intel() {
#if defined(__x86_64__)
    return __builtin_cpu_is("intel");
#else
    return false;
#endif
}

// The standard mode rounds to nearest even, keeps subnormals and traps nothing.
#if defined(__x86_64__)
struct FloatMode {
    unsigned sse;
    unsigned short x87;  // libm's software fma reads the rounding mode from here
};
static inline void set_float_mode(FloatMode mode) { asm volatile("ldmxcsr %0; fldcw %1" : : "m"(mode.sse), "m"(mode.x87) : "memory"); }
static inline FloatMode enter_standard_mode() {
    FloatMode found;
    asm volatile("stmxcsr %0; fnstcw %1" : "=m"(found.sse), "=m"(found.x87));
    set_float_mode({0x1F80, 0x037F});
    return found;
}
#elif defined(__aarch64__)
typedef uint64_t FloatMode;
static inline void set_float_mode(FloatMode mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
static inline FloatMode enter_standard_mode() {
    FloatMode found;
    asm volatile("mrs %0, fpcr" : "=r"(found));
    set_float_mode(0);
    return found;
}
#else
typedef fenv_t FloatMode;
static inline void set_float_mode(FloatMode mode) { fesetenv(&mode); }
static inline FloatMode enter_standard_mode() {
    FloatMode found;
    fegetenv(&found);
    fesetenv(FE_DFL_ENV);
    return found;
}
#endif

static inline int64_t take_next(int64_t* counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }

}  // namespace convdrop

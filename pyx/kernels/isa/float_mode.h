// A thread's floating-point mode. The standard one rounds to nearest even, keeps subnormals and traps nothing.
#pragma once
#include <fenv.h>
#include <stdint.h>

namespace convdrop {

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

}  // namespace convdrop

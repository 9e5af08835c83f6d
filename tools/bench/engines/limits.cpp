// The machine's limits: chains of FMAs that never leave the registers, and a plain copy.
#include <cstdint>
#include <cstring>

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));
constexpr int kChains = VECTOR_BYTES == 32 ? 12 : 24;

// Returns how many floating-point operations it did.
extern "C" double multiply_add(int64_t steps, float* sink, int threads) {
#pragma omp parallel num_threads(threads)
    {
        Vector sums[kChains], factor = Vector{} + sink[0];
#pragma GCC unroll 24
        for (int chain = 0; chain < kChains; ++chain) sums[chain] = factor + float(chain);
        for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 24
            for (int chain = 0; chain < kChains; ++chain) sums[chain] = sums[chain] * factor + factor;
        }
        Vector total = {};
#pragma GCC unroll 24
        for (int chain = 0; chain < kChains; ++chain) total += sums[chain];
        if (total[0] + total[VECTOR_BYTES / 4 - 1] < 0) sink[1] = total[1];
    }
    return 2.0 * steps * kChains * (VECTOR_BYTES / 4) * threads;
}

extern "C" void copy(char* to, const char* from, int64_t size, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int part = 0; part < threads; ++part)
        std::memcpy(to + size * part / threads, from + size * part / threads, size * (part + 1) / threads - size * part / threads);
}

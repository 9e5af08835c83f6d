// Runs each kernel of pyx/kernels/ops/activations.h on every float32, against its definition in convdrop/include.
#include <stdio.h>

#include "ops/operators.h"

namespace convdrop {
namespace {

constexpr int kRun = 4096;

// A NaN's sign and payload are outside the contract.
template <template <class> class Operation>
bool matches(const char* name) {
    int64_t wrong = 0;
#pragma omp parallel for schedule(dynamic, 256) reduction(+ : wrong)
    for (int64_t first = 0; first < int64_t(1) << 32; first += kRun) {
        float x[kRun], found[kRun];
        for (int i = 0; i < kRun; ++i) x[i] = same_bits<float>(uint32_t(first + i));
        const Box box = {
            {reinterpret_cast<char*>(found), reinterpret_cast<char*>(x)}, {kRun, 1, 1}, {{sizeof(float)}, {sizeof(float)}}};
        Apply<Operation, float>::run(&box);
        int in_run = 0;
#pragma omp simd reduction(+ : in_run)
        for (int i = 0; i < kRun; ++i) {
            const float defined = Operation<float>::value(x[i]);
            in_run += (bits_of(found[i]) != bits_of(defined)) & ((found[i] == found[i]) | (defined == defined));
        }
        wrong += in_run;
    }
    printf("%-10s %lld of 2^32 results differ\n", name, static_cast<long long>(wrong));
    fflush(stdout);
    return !wrong;
}

template <template <class> class Operation>
bool matches_if_phased(const char* name) {
    if constexpr (kHasPhases<Operation>) return matches<Operation>(name);
    else return true;
}

bool all_match() {
    bool all = true;
#define CONVDROP_CHECK(types, Result, name, ...) all &= matches_if_phased<Operator_##name>(#name);
    CONVDROP_ELEMENTWISE(CONVDROP_CHECK)
    return all;
}

}  // namespace
}  // namespace convdrop

int main() { return !convdrop::all_match(); }

// The commonest start of a chain that finishes a convolution, which kernels apply to vectors of channels as they store them.
#pragma once
#include "kernels.h"

namespace convdrop {

enum Activation { kIdentity, kRelu, kClamp, kLeak, kActivations };
constexpr int kWidestVector = 64;

// Three optional stages, in this order: normalize(v, mean, scale, shift), v + residual, and an activation.
// With numbers for the other two operands, the first is also exactly a product, a sum or a difference.
struct Epilogue {
    bool normalizes, adds_residual;
    int activation;
    const char* affine[3];          // the mean, scale and shift: dense along the channels, or a vector of one number
    int64_t varies[3];              // -1 for the former, 0 for the latter
    int64_t residual;               // its distance from the output, whose strides it has
    char limits[2][kWidestVector];  // vectors of one number: kClamp's bounds, which are not NaN, or kLeak's slope
};

}  // namespace convdrop

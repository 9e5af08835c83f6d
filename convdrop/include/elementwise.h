// The elementwise operators: X(name, value). `a` and `b` are the operands and T is their type.
#pragma once
#include "contract.h"

#define CONVDROP_ELEMENTWISE(X)          \
    X(add, a + b)                        \
    X(sub, a - b)                        \
    X(mul, a* b)                         \
    X(div, a / b)                        \
    X(neg, -a)                           \
    X(sqrt, square_root(a))              \
    X(relu, a <= 0 ? T(0) : a)           \
    X(where_positive, b <= 0 ? T(0) : a) \
    X(scale_or_drop, b == 0 ? T(0) : a * b)

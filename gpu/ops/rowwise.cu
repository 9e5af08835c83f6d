// The kernels over rows.cu. Most models use several, so they are compiled as one, and nvcc starts once.
#pragma once
#include "ops/extreme.cu"
#include "ops/normalize.cu"
#include "ops/softmax.cu"

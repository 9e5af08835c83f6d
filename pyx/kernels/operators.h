// The loop around each operator of include/elementwise.h. The compiler vectorises its blocks.
#pragma once
#include "vector.h"

namespace convdrop {
namespace {

// Where one operand's blocks come from. A broadcast one is a block of copies that never advances.
template <class T>
struct Feed {
    const char* at;
    int64_t step;
};

template <class T>
CONVDROP_INLINE Feed<T> feed_of(const Box& box, int operand, int64_t j, int64_t k, char* copies) {
    const int64_t* stride = box.stride[operand];
    const char* row = box.data[operand] + j * stride[1] + k * stride[2];
    if (stride[0]) return {row, sizeof(T)};
    const T value = load<T>(row);
#pragma omp simd
    for (int i = 0; i < kShortestRow; ++i) store(copies + i * sizeof(T), value);
    return {copies, 0};
}

struct Ahead {
    int64_t bytes[2];
};

template <class Operation, class Signature = typename Operation::Signature>
struct Apply;

template <class Operation, class Out, class... In>
struct Apply<Operation, Out(In...)> {
    CONVDROP_INLINE void row(char* out, int64_t count, Ahead ahead, Feed<In>... feeds) {
        // A ragged end is a last block that overlaps the one before. It is computed first and stored last,
        // since `out` may be an operand. Both passes share one copy of the operator's code.
        alignas(64) char last[kShortestRow * sizeof(Out)];
        const bool ragged = count % kShortestRow;
        _Pragma("GCC unroll 1") for (int pass = !ragged; pass < 2; ++pass) {
            char* to = pass ? out : last;
            for (int64_t first = pass ? 0 : count - kShortestRow; first <= count - kShortestRow; first += kShortestRow) {
                if constexpr (sizeof...(In) >= 4)
                    UNROLLED_FOR (int line = 0; line < int(sizeof last); line += 64)
                        for (int64_t bytes : ahead.bytes) prefetch_line<2>(out, first * sizeof(Out) + line + bytes);
                block(to, feeds.at + first * feeds.step...);
                to += sizeof last;
            }
        }
        if (ragged) __builtin_memcpy(out + (count - kShortestRow) * sizeof(Out), last, sizeof last);
    }

    template <class... Pointer>
    CONVDROP_INLINE void block(char* out, Pointer... from) {
#pragma omp simd
        for (int64_t i = 0; i < kShortestRow; ++i)
            store<Out>(out + i * sizeof(Out), Operation::value(load<In>(from + i * sizeof(In))...));
    }

    template <std::size_t... Index>
    CONVDROP_INLINE void rows(const Box& box, std::index_sequence<Index...>) {
        alignas(64) char copies[sizeof...(In)][kShortestRow * 8];
        for (int64_t k = 0; k < box.size[2]; ++k)
            for (int64_t j = 0; j < box.size[1]; ++j)
                row(box.data[0] + j * box.stride[0][1] + k * box.stride[0][2], box.size[0], {box.ahead[0], box.ahead[1]},
                    feed_of<In>(box, Index + 1, j, k, copies[Index])...);
    }

    static void run(const Box* box) { rows(*box, std::index_sequence_for<In...>{}); }
};

template <class Operation>
constexpr Operator operator_if_it_exists() {
    if constexpr (Operation::kExists) return Apply<Operation>::run;
    else return nullptr;
}

}  // namespace
}  // namespace convdrop

// The loop around each operator of include/elementwise.h. The compiler vectorises its blocks.
#pragma once
#include "isa/vector.h"
#include "ops/elementwise_kernels.h"

namespace convdrop {
namespace {

// Where one operand's blocks come from. A broadcast one is a block of copies that never advances.
template <class T>
struct Feed {
    const char* at;
    int64_t step;
};

// Which operands are dense where an operator is most used, as bits, or 0. That case is compiled apart, so that the
// broadcast operands stay in registers.
template <template <class> class Operation>
constexpr unsigned kUsuallyDense = 0;
template <>
constexpr unsigned kUsuallyDense<Operator_copy> = 0b1;
template <>
constexpr unsigned kUsuallyDense<Operator_clamp> = 0b1;
template <>
constexpr unsigned kUsuallyDense<Operator_centered_square> = 0b1;
template <>
constexpr unsigned kUsuallyDense<Operator_centered_product> = 0b11;
template <>
constexpr unsigned kUsuallyDense<Operator_normalize> = 0b1;
template <>
constexpr unsigned kUsuallyDense<Operator_normalize_backward> = 0b101;

CONVDROP_INLINE unsigned dense_operands(const Box& box, int count) {
    unsigned dense = 0;
    for (int operand = 0; operand < count; ++operand) dense |= (box.stride[1 + operand][0] != 0) << operand;
    return dense;
}

// Dense is `dense_operands` if that is known, or else 0.
template <class T, unsigned Dense, int Operand>
CONVDROP_INLINE Feed<T> feed_of(const Box& box, int64_t j, int64_t k, char* copies) {
    const int64_t* stride = box.stride[1 + Operand];
    const char* row = box.data[1 + Operand] + j * stride[1] + k * stride[2];
    if (Dense ? Dense >> Operand & 1 : stride[0]) return {row, sizeof(T)};
    const T value = load<T>(row);
#pragma omp simd
    for (int i = 0; i < kShortestRow; ++i) store(copies + i * sizeof(T), value);
    return {copies, 0};
}

template <template <class> class Operation, class T, class Signature = typename Operation<T>::Signature>
struct Apply;

template <template <class> class Operation, class T, class Out, class... In>
struct Apply<Operation, T, Out(In...)> {
    template <int Streams>
    CONVDROP_INLINE void row(char* out, int64_t count, const int64_t (&ahead)[2], Feed<In>... feeds) {
        // A ragged end is a last block that overlaps the one before. It is computed first and stored last,
        // since `out` may be an operand. Both passes share one copy of the operator's code.
        alignas(64) char last[kShortestRow * sizeof(Out)];
        const bool ragged = count % kShortestRow;
        _Pragma("GCC unroll 1") for (int pass = !ragged; pass < 2; ++pass) {
            char* to = pass ? out : last;
            for (int64_t first = pass ? 0 : count - kShortestRow; first <= count - kShortestRow; first += kShortestRow) {
                UNROLLED_FOR (int stream = 0; stream < Streams; ++stream)
                    UNROLLED_FOR (int line = 0; line < int(sizeof last); line += 64)
                        prefetch_line<2>(out, first * sizeof(Out) + line + ahead[stream]);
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
            store<Out>(out + i * sizeof(Out), Operation<T>::value(load<In>(from + i * sizeof(In))...));
    }

    template <unsigned Dense, int... Index>
    CONVDROP_INLINE void rows(const Box& box, std::integer_sequence<int, Index...>) {
        constexpr int kStreams = sizeof...(In) >= 4 ? __builtin_popcount(Dense) : 0;
        const int64_t ahead[2] = {box.ahead[0], box.ahead[1]};
        alignas(64) char copies[sizeof...(In)][kShortestRow * 8];
        for (int64_t k = 0; k < box.size[2]; ++k)
            for (int64_t j = 0; j < box.size[1]; ++j)
                row<kStreams>(box.data[0] + j * box.stride[0][1] + k * box.stride[0][2], box.size[0], ahead,
                              feed_of<In, Dense, Index>(box, j, k, copies[Index])...);
    }

    static void run(const Box* box) {
        constexpr unsigned kUsual = kUsuallyDense<Operation>;
        constexpr auto kOperands = std::make_integer_sequence<int, sizeof...(In)>{};
        if constexpr (kUsual)
            if (dense_operands(*box, sizeof...(In)) == kUsual) return rows<kUsual>(*box, kOperands);
        rows<0>(*box, kOperands);
    }
};

template <template <class> class Operation, class T>
constexpr Operator operator_if_it_exists() {
    if constexpr (Operation<T>::kExists) return Apply<Operation, T>::run;
    else return nullptr;
}

}  // namespace
}  // namespace convdrop

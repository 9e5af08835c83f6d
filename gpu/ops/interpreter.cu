// Runs a few operators of include/elementwise.h on a quad, whose values stay in registers from one to the next.
// All threads take the same branches, so a kernel for each operator or chain would mostly add to the wait for nvcc.
#pragma once
#include "ops/operators.cu"

// A few instructions each. A kernel that has only these needs fewer registers, and makes no call.
// clang-format off
#define CONVDROP_LIGHT_OPERATORS(X) \
    X(copy) X(add) X(sub) X(mul) X(add_scaled) X(neg) X(abs) X(relu) X(maximum) X(minimum) X(clamp) X(where) X(eq) X(ne) X(lt) X(le) \
    X(leak) X(where_positive) X(tanh_backward) X(sigmoid_backward) X(normalize) X(normalize_backward) X(lerp) X(addcmul) X(blend) \
    X(blend_square)

// clang-format on

namespace convdrop {

#define CONVDROP_NUMBER(types, Result, name, ...) kOperator_##name,
enum OperatorNumber { CONVDROP_ELEMENTWISE(CONVDROP_NUMBER) };

// The result's bits, whatever its type.
template <class Operator>
CONVDROP_INLINE uint64_t result_bits(const T (&values)[kMaxOperands]) {
    auto result = evaluate<Operator>(values);
    if constexpr (kIsFloat<decltype(result)>) return bits_of(result);
    else return result;
}

static __device__ __noinline__ uint64_t apply(int number, T a, T b, T c, T d, T e, T f, T g) {
    const T values[kMaxOperands] = {a, b, c, d, e, f, g};
#define CONVDROP_CASE(types, Result, name, ...) \
    case kOperator_##name:                      \
        return result_bits<Operator_##name<T>>(values);
    switch (number) { CONVDROP_ELEMENTWISE(CONVDROP_CASE) }
    return 0;
}

constexpr int kRegisters = 4, kInstructions = 16, kNumbers = 24, kFirstArray = kRegisters + kNumbers, kNoIndex = 255;

struct Code {
    int64_t length;
    double numbers[kNumbers];
    struct Instruction {
        uint8_t number, arity;
        uint8_t target, store;  // the register and the array that take the result, or kNoIndex
        uint8_t sources[8];     // registers, then numbers, then arrays
    } instructions[kInstructions];
};

template <class Operator>
CONVDROP_INLINE Quad evaluate_quad(const Quad (&operands)[kMaxOperands]) {
    Quad result;
    UNROLLED_FOR (int i = 0; i < 4; ++i) {
        T values[kMaxOperands];
        UNROLLED_FOR (int j = 0; j < kMaxOperands; ++j) values[j] = operands[j].at[i];
        result.at[i] = T(evaluate<Operator>(values));
    }
    return result;
}

template <bool IsLight>
CONVDROP_INLINE Quad apply_quad(int number, const Quad (&in)[kMaxOperands]) {
#define CONVDROP_LIGHT_CASE(name) \
    case kOperator_##name:        \
        return evaluate_quad<Operator_##name<T>>(in);
    switch (number) { CONVDROP_LIGHT_OPERATORS(CONVDROP_LIGHT_CASE) }
    Quad result{};
    if constexpr (!IsLight) {
        UNROLLED_FOR (int i = 0; i < 4; ++i) {
            const uint64_t bits =
                apply(number, in[0].at[i], in[1].at[i], in[2].at[i], in[3].at[i], in[4].at[i], in[5].at[i], in[6].at[i]);
            if constexpr (sizeof(T) == 4) result.at[i] = same_bits<T>(uint32_t(bits));
            else if constexpr (sizeof(T) == 8) result.at[i] = same_bits<T>(bits);
        }
    }
    return result;
}

// `arrays` has `load(array)` and `store(array, quad)`. A Flag is held as a T.
// Requires: T is a float, and so is the result of each operator that is not light. IsSingle is for one instruction.
template <bool IsLight, bool IsSingle = false, class Arrays>
CONVDROP_INLINE void interpret(const Code& code, const Arrays& arrays) {
    if constexpr (kIsFloat<T>) {
        Quad registers[kRegisters] = {}, operands[kMaxOperands] = {};
        ROLLED_FOR (int at = 0; at < int(code.length); ++at) {
            const Code::Instruction& instruction = code.instructions[at];
            UNROLLED_FOR (int j = 0; j < kMaxOperands; ++j) {
                if (j >= instruction.arity) break;
                const int source = instruction.sources[j];
                if (source >= kFirstArray) {
                    operands[j] = arrays.load(source - kFirstArray);
                } else if (IsSingle || source >= kRegisters) {
                    const T number = T(code.numbers[source - kRegisters]);
                    operands[j] = {{number, number, number, number}};
                } else {
                    // An index that is not a constant would move the registers to memory.
                    UNROLLED_FOR (int r = 0; r < kRegisters; ++r)
                        UNROLLED_FOR (int i = 0; i < 4; ++i) operands[j].at[i] = source == r ? registers[r].at[i] : operands[j].at[i];
                }
            }
            const Quad result = apply_quad<IsLight>(instruction.number, operands);
            if (instruction.store != kNoIndex) arrays.store(instruction.store, result);
            if constexpr (IsSingle) {
                return;
            } else if (at + 1 < int(code.length)) {
                UNROLLED_FOR (int r = 0; r < kRegisters; ++r)
                    UNROLLED_FOR (int i = 0; i < 4; ++i)
                        registers[r].at[i] = instruction.target == r ? result.at[i] : registers[r].at[i];
            }
        }
    }
}

}  // namespace convdrop

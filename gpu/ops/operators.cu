// Calls an operator of include/elementwise.h on an array of operands.
#pragma once
#include "elementwise.h"
#include "common/strided.cu"

namespace convdrop {

template <class Signature>
struct Arity;
template <class Result, class... Operands>
struct Arity<Result(Operands...)> {
    static constexpr int kCount = sizeof...(Operands);
};

template <class Operator>
constexpr int kOperandsOf = Arity<typename Operator::Signature>::kCount;

// Passes the operator as many of `values` as it has operands. One that T lacks is never launched, but its case must compile.
template <class Operator, int Size, class... Taken>
CONVDROP_INLINE auto evaluate(const T (&values)[Size], Taken... taken) {
    if constexpr (!Operator::kExists) return T(0);
    else if constexpr (sizeof...(Taken) == kOperandsOf<Operator>) return Operator::value(taken...);
    else return evaluate<Operator>(values, taken..., values[sizeof...(Taken)]);
}

}  // namespace convdrop

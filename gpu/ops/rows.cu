// Operands that are cut into rows, such as channels, groups or tokens. A team of teams.cu takes each row.
#pragma once
#include "ops/teams.cu"

namespace convdrop {

constexpr int kRowRank = 3;

// The axes of a row, innermost first, with fewer than 2^30 elements.
template <int Operands>
struct RowNest {
    int count;
    SmallDivisor sizes[kRowRank - 1];
    int64_t strides[kRowRank][Operands];

    struct Index {
        unsigned at[kRowRank];
    };

    CONVDROP_METHOD Index index(unsigned number) const {
        const unsigned inner = sizes[0].take(number), middle = sizes[1].take(number);
        return {{inner, middle, number}};
    }
    CONVDROP_METHOD int64_t offset(const Index& index, int operand) const {
        return index.at[0] * strides[0][operand] + index.at[1] * strides[1][operand] + index.at[2] * strides[2][operand];
    }
};

template <int Operands>
struct RowOperands {
    T* first[Operands];
    ThreadNest<Operands> rows;
    RowNest<Operands> row;
};

// One row of every operand. Over operand 0, it is the `Row` of include/moments.h.
template <class Team, int Operands>
struct TeamRow {
    using Index = typename RowNest<Operands>::Index;
    const RowOperands<Operands>& operands;
    const int64_t (&starts)[Operands];  // the row's offset in each operand
    const T* x = operands.first[0] + starts[0];
    int count = operands.row.count;

    CONVDROP_METHOD bool has(int operand) const { return operands.first[operand]; }
    CONVDROP_METHOD T& element(int operand, int64_t offset = 0) const { return operands.first[operand][starts[operand] + offset]; }
    CONVDROP_METHOD T& element(int operand, const Index& index) const {
        return operands.first[operand][starts[operand] + operands.row.offset(index, operand)];
    }
    CONVDROP_METHOD T at(int number) const { return x[operands.row.offset(operands.row.index(number), 0)]; }

    // The first round is short, since a mean is nearly always between a few of the elements.
    CONVDROP_METHOD Bounds<T> bounds(T enough) const {
        Bounds<T> found;
        ROLLED_FOR (int start = 0, end = Team::kSize; start < count && !holds(found, enough);
                    start = end, end = least(end, 1 << 26) * 16) {
            ROLLED_FOR (int i = start + Team::member(); i < least(end, count); i += Team::kSize) {
                const T value = at(i);
                found = widened(found, value, value);
            }
            found = Team::joined(found);
        }
        return found;
    }

    template <int InFlight = 1, class Term>
    CONVDROP_METHOD T sum(Term term) const {
        return Team::template sums<1, InFlight>(count, [&](int i) { return Sums<1>{{term(at(i))}}; }).at[0];
    }

    // Sets each element of Operand to `value(index)`. A few values come first, as the compiler may not move a load past a store.
    template <int Operand, class Value>
    CONVDROP_METHOD void fill(Value value) const {
        const auto& nest = operands.row;
        ROLLED_FOR (int first = Team::member(); first < nest.count; first += 4 * Team::kSize) {
            Index indices[4];
            T values[4];
            UNROLLED_FOR (int j = 0; j < 4; ++j)
                values[j] = value(indices[j] = nest.index(least(first + j * Team::kSize, nest.count - 1)));
            UNROLLED_FOR (int j = 0; j < 4; ++j)
                if (first + j * Team::kSize < nest.count) element(Operand, indices[j]) = values[j];
        }
    }
};

// A kernel in which each team calls `name(row, p)`. Parameters has the field `operands`, and the constant kOperands.
#define CONVDROP_BY_TEAM(kernel, name, Parameters, Team)                   \
    CONVDROP_KERNEL(kernel, Parameters, Team::kBlock, 1) {                 \
        const int64_t number = Team::row(first_block);                     \
        if (number >= p.operands.rows.count) return;                       \
        int64_t starts[Parameters::kOperands] = {};                        \
        p.operands.rows.locate(number, starts);                            \
        name(TeamRow<Team, Parameters::kOperands>{p.operands, starts}, p); \
    }
#define CONVDROP_BY_TEAMS(name, Parameters)                      \
    CONVDROP_BY_TEAM(name##_by_warp, name, Parameters, WarpTeam) \
    CONVDROP_BY_TEAM(name##_by_block, name, Parameters, BlockTeam)

}  // namespace convdrop

// Prefetching of the next task's memory, from inside a micro-kernel.
#pragma once
#include "kernels.h"

namespace convdrop {

// Memory that the next task will touch. Tiles prefetch it a piece at a time, since a burst would fill the miss buffers and stall them.
constexpr int kPieceBytes = 256, kPieceCredit = 1 << 16, kMaxStripes = 32;
struct Stripe {
    const char* row;
    int64_t at, last;  // the next piece in the row, and its last
    int64_t rows, stride;
};
struct Prefetch {
    Stripe *next, *end;
    int64_t pieces;
    int64_t rate, credit;  // what each step of a tile earns, and what is not yet spent
    Stripe stripes[kMaxStripes];
};

CONVDROP_INLINE void prefetch_some(Prefetch& ahead, int64_t steps) {
    int64_t credit = ahead.credit + steps * ahead.rate;
    for (; credit >= kPieceCredit && ahead.next != ahead.end; credit -= kPieceCredit) {
        Stripe& stripe = *ahead.next;
        UNROLLED_FOR (int line = 0; line < kPieceBytes; line += 64) prefetch_line<2>(stripe.row, stripe.at + line);
        if (stripe.at < stripe.last) stripe.at = smaller(stripe.at + kPieceBytes, stripe.last);
        else if (--stripe.rows) stripe.at = 0, stripe.row += stripe.stride;
        else ++ahead.next;
    }
    ahead.credit = credit;
}

}  // namespace convdrop

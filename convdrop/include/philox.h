// Philox4x32-10, for one counter or a vector of them.
#pragma once
#include "contract.h"

namespace convdrop {

constexpr int kPhiloxRounds = 10;

// Each 32-bit word sits in the low half of a 64-bit lane, where a widening multiply wants it.
// The high halves hold leftovers.
template <class Lanes>
struct PhiloxState {
    Lanes word[4];
};

template <class Lanes>
CONVDROP_INLINE PhiloxState<Lanes> philox_counter(Lanes block, uint64_t call) {
    return {{block, block >> 32, Lanes{} + call, Lanes{} + (call >> 32)}};
}

CONVDROP_INLINE uint32_t philox_key(uint64_t seed, int round, int half) {
    return half ? uint32_t(seed >> 32) + round * 0xBB67AE85u : uint32_t(seed) + round * 0x9E3779B9u;
}

template <class Lanes, class Multiply>
CONVDROP_INLINE PhiloxState<Lanes> philox_round(PhiloxState<Lanes> state, Lanes key0, Lanes key1, Multiply multiply_low) {
    Lanes first = multiply_low(state.word[0], Lanes{} + 0xD2511F53u);
    Lanes second = multiply_low(state.word[2], Lanes{} + 0xCD9E8D57u);
    return {{(second >> 32) ^ (state.word[1] ^ key0), second, (first >> 32) ^ (state.word[3] ^ key1), first}};
}

CONVDROP_INLINE PhiloxState<uint64_t> philox(uint64_t seed, uint64_t call, uint64_t block) {
    auto state = philox_counter(block, call);
    for (int round = 0; round < kPhiloxRounds; ++round)
        state = philox_round<uint64_t>(state, philox_key(seed, round, 0), philox_key(seed, round, 1),
                                       [](uint64_t a, uint64_t b) { return uint32_t(a) * b; });
    return state;
}

}  // namespace convdrop

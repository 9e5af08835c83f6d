// Vectorised Philox, and what is made from its words.
#pragma once
#include "distributions.h"
#include "ops/map.h"
#include "ops/random_kernels.h"

namespace convdrop {
namespace {

class WordSource {
    using V = Vector<uint64_t>;
    static constexpr int kBlocks = kLanes<uint64_t>;
    V keys[kPhiloxRounds][2], lane_block;
    uint64_t call;

   public:
    // Independent streams hide the multiplier's latency.
    template <int Streams, class Lanes = V>
    ALWAYS_INLINE void generate(uint32_t* words, uint64_t block) const {
        PhiloxState<Lanes> states[Streams];
        UNROLLED_FOR (int s = 0; s < Streams; ++s) states[s] = philox_counter(lane_block + (block + s * kBlocks), call);
        UNROLLED_FOR (int round = 0; round < kPhiloxRounds; ++round)
            UNROLLED_FOR (int s = 0; s < Streams; ++s)
                states[s] = philox_round(states[s], keys[round][0], keys[round][1], [](V a, V b) { return V(multiply_low(a, b)); });
        UNROLLED_FOR (int s = 0; s < Streams; ++s, words += 4 * kBlocks) {
            const Lanes* word = states[s].word;
            if constexpr (kBlocks == 1) {
                for (int i = 0; i < 4; ++i) words[i] = uint32_t(word[i]);
            } else {
                Lanes front = (word[0] & 0xFFFFFFFFu) | word[1] << 32, back = (word[2] & 0xFFFFFFFFu) | word[3] << 32;
                store(words, shuffle<ZipWithin16<0>>(front, back));
                store(words + 2 * kBlocks, shuffle<ZipWithin16<1>>(front, back));
            }
        }
    }

    static constexpr int64_t kBatch = 4 * kBlocks * kPhiloxStreams;

    explicit WordSource(const PhiloxStream& stream) : call(stream.call) {
        for (int round = 0; round < kPhiloxRounds; ++round)
            for (int half = 0; half < 2; ++half) keys[round][half] = V{} + philox_key(stream.seed, round, half);
        // Lanes take their blocks in the order that the final zip undoes.
        uint64_t order[kBlocks];
        for (int i = 0; i < kBlocks; ++i) order[i] = i / 2 + i % 2 * (kBlocks / 2);
        lane_block = load<V>(order);
    }

    // Hands words first, first + 1, ... to sink(words, how many came before, count), while they are in the cache.
    template <class Sink>
    ALWAYS_INLINE void each(uint64_t first, int64_t count, Sink sink) const {
        alignas(64) uint32_t words[kBatch];
        for (int64_t done = 0; done < count;) {
            const uint64_t index = first + done;
            if (index % 4 == 0 && count - done >= kBatch) {
                generate<kPhiloxStreams>(words, index / 4);
                sink(words, done, kBatch);
                done += kBatch;
            } else {
                const int64_t part = smaller(4 * kBlocks - index % 4, count - done);
                generate<1>(words, index / 4);
                sink(words + index % 4, done, part);
                done += part;
            }
        }
    }
};

void random_words(uint32_t* out, uint64_t first, int64_t count, const PhiloxStream* stream) {
    WordSource(*stream).each(first, count, [out](const uint32_t* words, int64_t at, int64_t part) ALWAYS_INLINE {
        __builtin_memcpy(out + at, words, part * sizeof *words);
    });
}

// One block by its counter. Philox's published test vectors use counters that no element's index reaches.
void random_block(uint32_t* out, uint64_t block, const PhiloxStream* stream) {
    uint32_t words[WordSource::kBatch];
    WordSource(*stream).generate<kPhiloxStreams>(words, block);
    __builtin_memcpy(out, words, 4 * sizeof *words);
}

template <class T>
struct KeepOrDrop {
    uint32_t threshold;
    T scale;
    T operator()(T x, uint32_t word) const {
        T scaled = x * scale;
        return word >= threshold ? scaled : T(0);
    }
};

// Preconditions: the elements are consecutive both in memory and in the stream, and `out` is exactly `x` or apart from it.
template <class T>
void dropout_run(char* out, const char* x, uint64_t first, int64_t count, const PhiloxStream* stream) {
    const KeepOrDrop<T> select{stream->threshold, T(stream->scale)};
    WordSource(*stream).each(first, count, [=](const uint32_t* words, int64_t at, int64_t part) ALWAYS_INLINE {
        map_row<T, T, uint32_t>(out + at * sizeof(T), sizeof(T), x + at * sizeof(T), sizeof(T), reinterpret_cast<const char*>(words),
                                sizeof *words, part, select);
    });
}

// Preconditions: those of `map`, with one uint32 of `words` for each element.
template <class T>
void dropout_select(char* out, const char* x, const char* words, const Loop* loops, const PhiloxStream* stream) {
    map<T, T, uint32_t>(out, x, words, loops, KeepOrDrop<T>{stream->threshold, T(stream->scale)});
}

// Elements first ... first + count - 1 of `rand` or `randn`. Preconditions: `first` is even, and `out` points to element 0.
template <class T>
void draw(char* out, int64_t first, int64_t count, bool normal, const PhiloxStream* stream) {
    // Each stage is a loop of its own, since a processor cannot look past the series of all of them.
    constexpr int kPairs = 128;
    const int bits = normal || sizeof(T) == 8 ? 53 : 24;
    alignas(64) uint32_t words[4 * kPairs];
    alignas(64) double values[2 * kPairs], even[kPairs], odd[kPairs];
    for (const int64_t end = first + count; first < end; first += 2 * kPairs) {
        const int elements = smaller(end - first, 2 * kPairs), pairs = (elements + 1) / 2;
        random_words(words, 2 * first, 4 * pairs, stream);
#pragma omp simd
        for (int i = 0; i < 2 * pairs; ++i) values[i] = fraction_of(words[2 * i], words[2 * i + 1], bits);
        if (normal) {
#pragma omp simd
            for (int i = 0; i < pairs; ++i) even[i] = normal_radius(values[2 * i]), odd[i] = values[2 * i + 1];
            for (int i = 0; i < pairs; ++i) {
                const Pair point = point_on_circle(odd[i]);
                values[2 * i] = even[i] * point.even, values[2 * i + 1] = even[i] * point.odd;
            }
        }
#pragma omp simd
        for (int i = 0; i < elements; ++i) store(out + (first + i) * sizeof(T), T(values[i]));
    }
}

}  // namespace
}  // namespace convdrop

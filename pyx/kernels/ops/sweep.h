// Cuts a Box into sweeps over whole blocks of kShortestRow elements. Broadcasting, ragged rows and the order of the loops are
// settled here, once for all operators, so that each operator's own code is one plain loop.
#pragma once
#include "isa/vector.h"
#include "ops/elementwise_kernels.h"

namespace convdrop {
namespace {

// `rows` times `count` dense blocks of the result and of each operand. Neither number is 0.
struct Sweep {
    char* at[1 + kMaxOperands];
    int64_t step[1 + kMaxOperands], row_step[1 + kMaxOperands], count, rows;
    int64_t prefetch[2];
    unsigned moving;  // a bit for each operand whose `step` is not 0
};

struct Sweeper {
    void (*sweep)(const Sweep&);
    int slots;
    uint8_t itemsize[1 + kMaxOperands];
};

// A block of copies for each of `rows` elements.
template <class T>
CONVDROP_INLINE void spread_as(char* blocks, const char* from, int64_t stride, int64_t rows) {
    constexpr int kBlock = kShortestRow * sizeof(T), kBytes = kVectorBytes && kVectorBytes <= kBlock ? kVectorBytes : 16;
    for (; rows; --rows, from += stride, blocks += kBlock) {
        const Vector<T, kBytes> copies = Vector<T, kBytes>{} + load<T>(from);
        UNROLLED_FOR (int at = 0; at < kBlock; at += kBytes) store(blocks + at, copies);
    }
}

CONVDROP_INLINE void spread(int itemsize, char* blocks, const char* from, int64_t stride, int64_t rows) {
    if (itemsize == 4) spread_as<uint32_t>(blocks, from, stride, rows);
    else if (itemsize == 8) spread_as<uint64_t>(blocks, from, stride, rows);
    else spread_as<uint8_t>(blocks, from, stride, rows);
}

template <int Bytes>
CONVDROP_INLINE void place_blocks(char* to, int64_t stride, const char* blocks, int64_t rows) {
    for (; rows; --rows, to += stride, blocks += Bytes) __builtin_memcpy(to, blocks, Bytes);
}

// Preconditions: those of an Operator.
[[maybe_unused]] __attribute__((noinline)) void sweep_box(const Box& box, const Sweeper& sweeper) {
    constexpr int kBufferBytes = 4096, kMostBlocksDown = 4;
    alignas(64) char buffer[kBufferBytes];
    const int slots = sweeper.slots;
    int64_t length = box.size[0], height = box.size[1];
    bool rows_join = height > 1;
    for (int slot = 0; slot < slots; ++slot) rows_join &= box.stride[slot][1] == length * box.stride[slot][0];
    if (rows_join) length *= height, height = 1;
    const int64_t blocks = length / kShortestRow, last = length - kShortestRow;
    const bool ragged = length % kShortestRow;

    // A group of rows is as many as the buffer has blocks for: one for a ragged end, and one for each broadcast operand.
    int per_row = ragged * sweeper.itemsize[0];
    for (int slot = 1; slot < slots; ++slot) per_row += box.stride[slot][0] ? 0 : sweeper.itemsize[slot];
    // Short rows are swept a column of blocks at a time: the loop is longer, and an operand that all rows share stands still.
    const bool down = blocks <= kMostBlocksDown && height > blocks;
    const int64_t group = per_row ? unsigned(kBufferBytes / kShortestRow) / unsigned(per_row) : down ? 64 : height;

    Sweep sweep;
    sweep.prefetch[0] = box.prefetch[0], sweep.prefetch[1] = box.prefetch[1];
    for (int64_t k = 0; k < box.size[2]; ++k)
        for (int64_t j = 0; j < height; j += group) {
            const int64_t rows = smaller(group, height - j);
            char *first[1 + kMaxOperands], *unused = buffer;
            int64_t along[1 + kMaxOperands], across[1 + kMaxOperands];
            for (int slot = 0; slot < slots; ++slot) {
                const int64_t* stride = box.stride[slot];
                first[slot] = box.data[slot] + (j * stride[1] + k * stride[2]);
                along[slot] = stride[0] * kShortestRow, across[slot] = stride[1];
                if (stride[0]) continue;
                const int64_t bytes = sweeper.itemsize[slot] * kShortestRow, distinct = stride[1] ? rows : 1;
                spread(sweeper.itemsize[slot], unused, first[slot], stride[1], distinct);
                first[slot] = unused, across[slot] = stride[1] ? bytes : 0, unused += distinct * bytes;
            }
            // A ragged end is a last block that overlaps the one before. It is computed first and stored last, since the
            // result may be an operand.
            if (ragged) {
                sweep.count = rows, sweep.rows = 1, sweep.moving = 0;
                sweep.at[0] = unused, sweep.step[0] = sweeper.itemsize[0] * kShortestRow, sweep.row_step[0] = 0;
                for (int slot = 1; slot < slots; ++slot) {
                    sweep.at[slot] = first[slot] + last * box.stride[slot][0], sweep.step[slot] = across[slot],
                    sweep.row_step[slot] = 0;
                    sweep.moving |= (across[slot] != 0) << (slot - 1);
                }
                sweeper.sweep(sweep);
            }
            sweep.count = down ? rows : blocks, sweep.rows = down ? blocks : rows, sweep.moving = 0;
            for (int slot = 0; slot < slots; ++slot) {
                sweep.at[slot] = first[slot];
                sweep.step[slot] = down ? across[slot] : along[slot], sweep.row_step[slot] = down ? along[slot] : across[slot];
                sweep.moving |= (sweep.step[slot] != 0) << slot >> 1;
            }
            sweeper.sweep(sweep);
            if (!ragged) continue;
            char* const ends = first[0] + last * sweeper.itemsize[0];
            if (sweeper.itemsize[0] == 4) place_blocks<4 * kShortestRow>(ends, across[0], unused, rows);
            else if (sweeper.itemsize[0] == 8) place_blocks<8 * kShortestRow>(ends, across[0], unused, rows);
            else place_blocks<kShortestRow>(ends, across[0], unused, rows);
        }
}

}  // namespace
}  // namespace convdrop

// One block of a plain matrix product: a linear layer, a 1x1 convolution, or a gradient of either.
//
// The block goes through the reduction a slab at a time. It packs that slab of the right operand into panels that stay in L2, and
// takes each tile of the left operand through all of them. Meanwhile the tiles prefetch the next slab, so weights that come from
// memory cost little more than their packing.
//
// Preconditions: see GemmShape. The block is not empty, and the scratch has the sizes that the planner's gemm.py gives it.
#pragma once
#include "conv/gemm_pack.h"

namespace convdrop {
namespace {

// A block's rows, cut into tiles of two neighbouring heights: a last tile of one or two would wait on the FMA latency.
struct RowTiles {
    int64_t count, height, taller;

    RowTiles(int64_t rows, int64_t most) : count((rows + most - 1) / most), height(rows / count), taller(rows % count) {}
    int64_t start(int64_t tile) const { return tile * height + smaller(tile, taller); }
};

template <class T>
class BlockProduct {
   public:
    BlockProduct(const GemmShape& shape, const GemmBlock& block, const GemmBlock* next, GemmScratch& scratch)
        : shape(shape),
          block(block),
          next(next),
          scratch(scratch),
          tiles(block.rows, shape.height),
          whole_panels(block.columns / (shape.width * kLanes<T>)),
          last_columns(block.columns % (shape.width * kLanes<T>)) {}

    void run() {
        start_job();
        // As in a binary counter, a chunk merges with as many of the waiting sums as its number ends in ones. The last merges with
        // them all, from the latest back. That is the order of the contract's `merge`, which carries an odd value over.
        int waiting = 0;
        for (int64_t first = 0, end; first < shape.depth; first = end) {
            end = end_of_slab(first);
            const bool is_last = end == shape.depth, ends_chunk = shape.chunked && end % kWeightGradChunk == 0;
            job.steps = end - first, job.resume = shape.chunked ? first % kWeightGradChunk : first;
            job.merges = is_last ? waiting : ends_chunk ? __builtin_ctzll(~uint64_t(first / kWeightGradChunk)) : 0;
            const bool packs_right = pack_right(first);
            job.far = is_last ? right_of_next_block() : right_lines(block, end);
            multiply_slab(first, end, scratch.sums + waiting * shape.slot_bytes, packs_right);
            if (ends_chunk) waiting += 1 - job.merges;
        }
    }

   private:
    static constexpr int64_t kSize = sizeof(T), kBytes = sizeof(Vector<T>);

    const GemmShape& shape;
    const GemmBlock& block;
    const GemmBlock* next;
    GemmScratch& scratch;
    const RowTiles tiles;
    const int64_t whole_panels, last_columns;
    Sweep job = {};

    int64_t vectors() const { return (block.columns + kLanes<T> - 1) / kLanes<T>; }

    int64_t end_of_slab(int64_t first) const {
        const int64_t end = smaller(first + shape.slab, shape.depth);
        return shape.chunked ? smaller(end, (first / kWeightGradChunk + 1) * kWeightGradChunk) : end;
    }

    void start_job() {
        job.left_row = shape.left_row, job.packed_left = scratch.left, job.next_packed_panel = shape.panel_bytes;
        job.right_column = shape.right_column, job.slot_bytes = shape.slot_bytes;
        job.out_row = shape.out_row, job.out_column = shape.out_column, job.bias_row = block.bias_row;
        if (block.bias_row) return;
        const Vector<T> first = fetch<T, true>(block.bias);
        for (int64_t j = 0, count = vectors(); j < count; ++j) store(scratch.bias + j * kBytes, first);
        if (block.bias_column)
            for (int64_t j = 0; j < block.columns; ++j) store(scratch.bias + j * kSize, load<T>(block.bias + j * block.bias_column));
    }

    // A matrix that has a dense axis, as rows along that.
    Lines lines_of(const char* start, int64_t rows, int64_t stride, int64_t columns, int64_t step) const {
        if (step != kSize) std::swap(rows, columns), std::swap(stride, step);
        if (!shape.prefetches || step != kSize) return {};
        int64_t bytes = columns * kSize;
        if (stride == bytes) bytes *= rows, rows = 1;
        return {uintptr_t(start) / 64 * 64, uintptr_t(start) + bytes, rows, bytes, stride};
    }

    Lines right_lines(const GemmBlock& of, int64_t first) const {
        return lines_of(of.right + first * shape.right_step, of.columns, shape.right_column, end_of_slab(first) - first,
                        shape.right_step);
    }

    Lines right_of_next_block() const { return next && next->right != scratch.packed ? right_lines(*next, 0) : Lines{}; }

    // The rows that follow those before `row` of this slab: in it, in the next slab, or in the next block.
    Lines left_lines(int64_t row, int64_t first) const {
        const GemmBlock* of = &block;
        if (row == block.rows) row = 0, first = end_of_slab(first);
        if (first == shape.depth) of = next, first = 0;
        if (!of) return {};
        const int64_t rows = smaller(of->rows - row, shape.height * shape.strip_tiles);
        return lines_of(of->left + row * shape.left_row + first * shape.left_step, rows, shape.left_row, end_of_slab(first) - first,
                        shape.left_step);
    }

    bool can_pack(int64_t rows) const { return whole_panels && rows >= kLeastPackingHeight && shape.width == kFullWidth; }

    // Returns whether the whole panels are left for the first tile to pack.
    bool pack_right(int64_t first) {
        if (scratch.packed == block.right && scratch.packed_columns == block.columns) return false;
        const bool is_packed = shape.right_access == kPackRight,
                   by_tile = is_packed && shape.right_column == kSize && can_pack(tiles.start(1));
        const int64_t skipped = is_packed && !by_tile ? 0 : block.columns - last_columns;
        const char* right = block.right + first * shape.right_step + skipped * shape.right_column;
        PanelPacker<T>{shape, skipped ? last_panel() : scratch.panels, right, job.steps, block.columns - skipped}.run();
        scratch.packed = job.steps == shape.depth ? block.right : nullptr, scratch.packed_columns = block.columns;
        return by_tile;
    }

    char* last_panel() const { return scratch.panels + (shape.right_access == kPackRight) * whole_panels * shape.panel_bytes; }

    void multiply_rows(int64_t rows, int64_t first, bool packs_right) {
        const int64_t panel_step = shape.width * kBytes, columns = shape.width * kLanes<T>;
        job.right = job.packed_right = scratch.panels, job.right_step = panel_step, job.next_panel = shape.panel_bytes;
        if (packs_right || shape.right_access != kPackRight) {
            job.right = block.right + first * shape.right_step, job.right_step = shape.right_step;
            job.next_panel = columns * shape.right_column;
        }
        int duty = packs_right ? kPacksRight : shape.shallow && can_pack(rows) ? kShallow : kOnlyMultiplies;
        if (shape.right_access == kTransposeInPlace) duty = kTransposes;
        const bool packs_left = shape.packs_left && duty <= kPacksRight && can_pack(rows);
        job.left_step = shape.left_step;
        if (packs_left) {
            sweep_loop<T>(rows, shape.width, duty | kPacksLeft)(job, 1, columns);
            job.left = scratch.left, job.left_step = kPackedLeftStep<T>;
        }
        sweep_loop<T>(rows, shape.width, duty)(job, whole_panels - packs_left, columns);
        if (!last_columns) return;
        job.right = last_panel(), job.right_step = panel_step;
        sweep_loop<T>(rows, (last_columns + kLanes<T> - 1) / kLanes<T>, kOnlyMultiplies)(job, 1, last_columns);
    }

    void multiply_slab(int64_t first, int64_t end, char* sums, bool packs_right) {
        const int64_t sums_row = vectors() * kBytes;
        for (int64_t tile = 0, row = 0; tile < tiles.count; ++tile) {
            const int64_t row_end = tiles.start(tile + 1);
            if (shape.prefetches && tile % shape.strip_tiles == 0)
                job.near = left_lines(tiles.start(smaller(tile + shape.strip_tiles, tiles.count)), first);
            job.left = block.left + first * shape.left_step + row * shape.left_row;
            job.sums = sums + row * sums_row, job.out = end == shape.depth ? block.out + row * shape.out_row : nullptr;
            job.next_out = row_end < block.rows ? (row_end - row) * shape.out_row : 0;
            job.column_bias = scratch.bias, job.row_bias = block.bias_row ? block.bias + row * block.bias_row : nullptr;
            multiply_rows(row_end - row, first, packs_right && tile == 0);
            row = row_end;
        }
    }
};

}  // namespace
}  // namespace convdrop

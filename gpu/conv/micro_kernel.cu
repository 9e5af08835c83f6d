// The micro-kernel: one block's tile of a matrix product. Each thread holds a few sums in registers, and each sum is one chain.
#pragma once
#include "common/strided.cu"

namespace convdrop {

template <int Rows, int Columns, int Depth, int ThreadRows, int ThreadColumns>
struct BlockTile {
    static constexpr int kRows = Rows, kColumns = Columns, kDepth = Depth;
    static constexpr int kThreadRows = ThreadRows, kThreadColumns = ThreadColumns;
    // A thread reads a panel in pieces: quads, or pairs in a thin tile.
    static constexpr int kPiece = ThreadRows < 4 ? ThreadRows : 4, kRowPieces = ThreadRows / kPiece,
                         kColumnPieces = ThreadColumns / kPiece;
    static constexpr int kRowThreads = Rows / ThreadRows, kColumnThreads = Columns / ThreadColumns;
    static constexpr int kBlock = kRowThreads * kColumnThreads;
    static_assert(ThreadRows % kPiece == 0 && ThreadColumns % kPiece == 0 && Depth % 4 == 0, "panels are written in quads");
    static_assert(kRowThreads % 8 == 0 && kColumnThreads % 4 == 0, "a warp is 8 by 4 threads");

    struct alignas(kPiece * sizeof(T) < 16 ? kPiece * sizeof(T) : 16) Piece {
        T at[kPiece];
    };

    // The spare quad moves each line of a panel to other banks, for loaders that store down a column.
    using LeftPanel = Quad[Depth][Rows / 4 + 1];
    using RightPanel = Quad[Depth][Columns / 4 + 1];
    struct SharedPanels {
        LeftPanel left[2];
        RightPanel right[2];
    };

    T sums[ThreadRows][ThreadColumns];

    // A warp is 8 by 4 threads, and a thread's pieces are far apart, so that a warp reads neighbouring pieces of a panel.
    CONVDROP_INLINE int row_piece(int i) { return threadIdx.x % 8 + threadIdx.x / 32 % (kRowThreads / 8) * 8 + i * kRowThreads; }
    CONVDROP_INLINE int column_piece(int j) {
        return threadIdx.x % 32 / 8 + threadIdx.x / 32 / (kRowThreads / 8) * 4 + j * kColumnThreads;
    }
    // Where sums[i][j] lies in the tile.
    CONVDROP_INLINE int row(int i) { return kPiece * row_piece(i / kPiece) + i % kPiece; }
    CONVDROP_INLINE int column(int j) { return kPiece * column_piece(j / kPiece) + j % kPiece; }

    CONVDROP_METHOD void accumulate(const LeftPanel& left, const RightPanel& right) {
        UNROLLED_FOR (int k = 0; k < Depth; ++k) {
            Piece a[kRowPieces], b[kColumnPieces];
            UNROLLED_FOR (int i = 0; i < kRowPieces; ++i) a[i] = ((const Piece*)left[k])[row_piece(i)];
            UNROLLED_FOR (int j = 0; j < kColumnPieces; ++j) b[j] = ((const Piece*)right[k])[column_piece(j)];
            UNROLLED_FOR (int i = 0; i < ThreadRows; ++i) {
                UNROLLED_FOR (int j = 0; j < ThreadColumns; ++j)
                    sums[i][j] = fused(a[i / kPiece].at[i % kPiece], b[j / kPiece].at[j % kPiece], sums[i][j]);
            }
        }
    }

    // A loader's `fetch` reads its next panel into registers, and `store` moves that to shared memory. One pair of panels
    // is in flight while the other is multiplied. Both loaders give zeros past `depth`, which can only turn a sum of -0 into +0.
    // `left.start_run(done)` does the work that most panels do not need, such as a change of tap, and gives the depth until the next.
    // Requires: every thread of the block calls it, with the same `depth`, and gets the same runs.
    template <class Left, class Right>
    CONVDROP_METHOD void multiply(SharedPanels& panels, int depth, Left left, Right right) {
        UNROLLED_FOR (int i = 0; i < ThreadRows; ++i)
            UNROLLED_FOR (int j = 0; j < ThreadColumns; ++j) sums[i][j] = 0;
        ROLLED_FOR (int done = 0, filling = 0; done < depth + Depth;) {
            const int end = least(done + left.start_run(done), depth + Depth);
            ROLLED_FOR (; done < end; done += Depth, filling ^= 1) {
                left.fetch(done);
                right.fetch(done);
                if (done > 0) accumulate(panels.left[filling ^ 1], panels.right[filling ^ 1]);
                left.store(panels.left[filling]);
                right.store(panels.right[filling]);
                __syncthreads();
            }
        }
    }

    // Four sums down column `j`.
    CONVDROP_METHOD Quad down(int quad, int j) const {
        return {{sums[4 * quad][j], sums[4 * quad + 1][j], sums[4 * quad + 2][j], sums[4 * quad + 3][j]}};
    }

    // Squares of 4 by 4 sums are numbered down the columns. Each takes the place of the one before it.
    CONVDROP_METHOD void drop_first_square() {
        UNROLLED_FOR (int to = 0, from = 1; from < kRowPieces * kColumnPieces; ++to, ++from)
            UNROLLED_FOR (int i = 0; i < 4; ++i)
                UNROLLED_FOR (int j = 0; j < 4; ++j)
                    sums[to % kRowPieces * 4 + i][to / kRowPieces * 4 + j] = sums[from % kRowPieces * 4 + i][from / kRowPieces * 4 + j];
    }
};

// The blocks that must fit on a multiprocessor at once. Three leave 168 registers for each of 128 threads, and doubles need more.
constexpr int kResidentTiles = sizeof(T) == 4 ? 3 : 2;

// Tiles take coordinates as 32 bits. The planner keeps them below 2^30, so a row that starts here is in the padding at every tap.
constexpr uint32_t kNowhere = 1u << 31;

}  // namespace convdrop

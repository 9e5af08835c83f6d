// The micro-kernel: one block's tile of a matrix product. Each thread holds a few sums in registers, and each sum is one chain.
#pragma once
#include "common/strided.cu"

namespace convdrop {

template <int Rows, int Columns, int Depth, int ThreadRows, int ThreadColumns>
struct BlockTile {
    static constexpr int kRows = Rows, kColumns = Columns, kDepth = Depth;
    static constexpr int kRowQuads = ThreadRows / 4, kColumnQuads = ThreadColumns / 4;
    static constexpr int kRowThreads = Rows / ThreadRows, kColumnThreads = Columns / ThreadColumns;
    static constexpr int kBlock = kRowThreads * kColumnThreads;
    static_assert(ThreadRows % 4 == 0 && ThreadColumns % 4 == 0 && Depth % 4 == 0, "panels are read and written in quads");
    static_assert(kRowThreads % 8 == 0 && kColumnThreads % 4 == 0, "a warp is 8 by 4 threads");

    // The spare quad moves each line of a panel to other banks, for loaders that store down a column.
    using LeftPanel = Quad[Depth][Rows / 4 + 1];
    using RightPanel = Quad[Depth][Columns / 4 + 1];
    struct SharedPanels {
        LeftPanel left[2];
        RightPanel right[2];
    };

    T sums[ThreadRows][ThreadColumns];

    // A warp is 8 by 4 threads, and a thread's quads are far apart, so that a warp reads neighbouring quads of a panel.
    CONVDROP_INLINE int row_quad(int i) { return threadIdx.x % 8 + threadIdx.x / 32 % (kRowThreads / 8) * 8 + i * kRowThreads; }
    CONVDROP_INLINE int column_quad(int j) {
        return threadIdx.x % 32 / 8 + threadIdx.x / 32 / (kRowThreads / 8) * 4 + j * kColumnThreads;
    }

    CONVDROP_METHOD void accumulate(const LeftPanel& left, const RightPanel& right) {
#pragma unroll 8
        for (int k = 0; k < Depth; ++k) {
            Quad a[kRowQuads], b[kColumnQuads];
            UNROLLED_FOR (int i = 0; i < kRowQuads; ++i) a[i] = left[k][row_quad(i)];
            UNROLLED_FOR (int j = 0; j < kColumnQuads; ++j) b[j] = right[k][column_quad(j)];
            UNROLLED_FOR (int i = 0; i < ThreadRows; ++i) {
                UNROLLED_FOR (int j = 0; j < ThreadColumns; ++j) sums[i][j] = fused(a[i / 4].at[i % 4], b[j / 4].at[j % 4], sums[i][j]);
            }
        }
    }

    // A loader's `fetch` reads its next panel into registers, and `store` moves that to shared memory. One pair of panels
    // is in flight while the other is multiplied. Both loaders give zeros past `depth`, which can only turn a sum of -0 into +0.
    // Requires: every thread of the block calls it, with the same `depth`.
    template <class Left, class Right>
    CONVDROP_METHOD void multiply(int depth, Left left, Right right) {
        __shared__ SharedPanels panels;
        UNROLLED_FOR (int i = 0; i < ThreadRows; ++i)
            UNROLLED_FOR (int j = 0; j < ThreadColumns; ++j) sums[i][j] = 0;
        for (int done = 0, filling = 0; done < depth + Depth; done += Depth, filling ^= 1) {
            if (done < depth) {
                left.fetch(done);
                right.fetch(done);
            }
            if (done > 0) accumulate(panels.left[filling ^ 1], panels.right[filling ^ 1]);
            if (done < depth) {
                left.store(panels.left[filling]);
                right.store(panels.right[filling]);
            }
            __syncthreads();
        }
    }

    // Four sums down column `j`, and four along row `i`.
    CONVDROP_METHOD Quad down(int quad, int j) const {
        return {{sums[4 * quad][j], sums[4 * quad + 1][j], sums[4 * quad + 2][j], sums[4 * quad + 3][j]}};
    }
    CONVDROP_METHOD Quad along(int i, int quad) const {
        return {{sums[i][4 * quad], sums[i][4 * quad + 1], sums[i][4 * quad + 2], sums[i][4 * quad + 3]}};
    }
};

// The blocks that must fit on a multiprocessor at once. Three leave 168 registers for each of 128 threads, and doubles need more.
constexpr int kResidentTiles = sizeof(T) == 4 ? 3 : 2;

// Tiles take coordinates as 32 bits. The planner keeps them below 2^30, so a row that starts here is in the padding at every tap.
constexpr uint32_t kNowhere = 1u << 31;

}  // namespace convdrop

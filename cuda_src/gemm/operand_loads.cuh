// The TMA loads that bring one operand's tile into a stage, step after step.
//
// TMA takes five times as long to fill in a row beyond the edge as to load one, so nothing beyond M or N is
// asked for. That part of the stage keeps what it held, which reaches only sums that are never stored.
#pragma once
#include "gemm/stage.cuh"
#include "ptx/tma.cuh"

namespace cuspear::gemm {

struct OperandMaps {
    TensorMap
        whole;  // [outer, inner, as stored]. Its box is one block's share, or all rows if they are fewer.
    TensorMap edge;  // The same with a box of the rows that the whole shares leave over, if there are any.
};

// Which batch axes each operand has of its own.
struct BatchAxes {
    int a_outer, a_inner, b_outer, b_inner;  // 1, or 0 where that operand is broadcast.
};

// The tile spans kExtent along M or N, in each of kHalves. kBlocks need it, and each loads a share for all.
template <class Stage, int kExtent, bool kTransposed, int kBlocks, int kHalves = 1>
struct OperandLoads {
    static constexpr int kShare = kHalves > 1 ? kExtent : (kTransposed ? Stage::kK : kExtent) / kBlocks;
    // Of a transposed tile: a line's worth, or half of that if it must be.
    static constexpr int kPanelColumns = kExtent % Stage::kK ? Stage::kK / 2 : Stage::kK;

    const OperandMaps& maps;
    int outer, inner;   // If the tile has halves, they take the place of `inner`.
    int first, length;  // The tile's start, and the operand's length, along M or N.
    int rank;           // Among the kBlocks.

    // What lands in each block at each step.
    INLINE int bytes() const {
        const int inside = clamp(length - first, 0, kExtent);
        return 128 * kHalves * (kTransposed ? ceil_div(inside, kPanelColumns) * kPanelColumns : inside);
    }

    INLINE void prefetch_edge_map() const {
        const int row = first + (kHalves > 1 ? 0 : rank * kShare);
        if (row < length && is_edge(row) && !kTransposed) ptx::prefetch(maps.edge);
    }

    template <class Tile>
    INLINE void load(Tile& tile, int k, ptx::Barrier& landed) const {
        const int row = rank * kShare;
        if constexpr (kTransposed) {
            static_assert(Tile::kPanelColumns == kPanelColumns);
            UNROLLED_FOR (int panel = 0; panel < Tile::kPanels; panel++) {
                const ptx::Corner corner = {outer, inner, k + row, first + panel * kPanelColumns};
                if (corner.column < length)
                    ptx::tma_load<kBlocks>(tile.box(panel, row), maps.whole, corner, landed);
            }
        } else if constexpr (kHalves > 1) {
            for (int half = rank; half < kHalves; half += kBlocks)
                load_rows(tile.box(0, half * kShare), {outer, half, first, k}, landed);
        } else {
            load_rows(tile.box(0, row), {outer, inner, first + row, k}, landed);
        }
    }

  private:
    INLINE bool is_edge(int row) const { return row > 0 && row + kShare > length; }

    INLINE void load_rows(u32 target, ptx::Corner corner, ptx::Barrier& landed) const {
        if (corner.row < length)
            ptx::tma_load<kBlocks>(target, is_edge(corner.row) ? maps.edge : maps.whole, corner, landed);
    }
};

}  // namespace cuspear::gemm

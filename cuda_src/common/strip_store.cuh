// Writing a warp's accumulators to global memory through shared memory and TMA, which clips at the edges.
#pragma once
#include "common/pack.cuh"
#include "common/shared_tile.cuh"
#include "ptx/tma.cuh"

namespace cuspear {

// One warp's staging for strips of 16 x kColumns, a panel at a time. Its buffers take turns, so one is filled
// while TMA reads the other; and as no other warp uses them, no block-wide barrier is needed.
template <class Out, int kColumns>
struct StripStore {
    static constexpr int kPanelColumns = widest_swizzle(kColumns * sizeof(Out)) / sizeof(Out);
    SharedTile<Out, 16, kPanelColumns> buffers[2];

    // `turn` starts at 0 and belongs to this warp. `d` holds kPanelColumns / 2 accumulators.
    template <class Sum>
    INLINE void store_panel(int& turn, const TensorMap& map, ptx::Corner corner, const Sum* d) {
        auto& buffer = buffers[turn ^= 1];
        const int lane = ptx::lane();
        if (lane == 0) ptx::tma_store_wait<1>();
        __syncwarp();
        if constexpr (kIsHalf<Out>) {
            UNROLLED_FOR (int column = 0; column < kPanelColumns; column += 16) {
                u32 words[4];
                ptx::round_fragment<Out>(words, d + column / 2);
                ptx::store_matrices(buffer.address(lane % 16, column + lane / 16 * 8), words);
            }
        } else {
            UNROLLED_FOR (int i = 0; i < kPanelColumns / 2; i += 2) {
                store_run<2>(buffer.at(lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2), d + i);
            }
        }
        ptx::fence_shared_for_async();
        __syncwarp();
        if (lane == 0) ptx::tma_store(map, corner, buffer.box(0));
    }

    // Before the block exits.
    static INLINE void drain() {
        if (ptx::lane() == 0) ptx::tma_store_wait<0>();
    }
};

}  // namespace cuspear

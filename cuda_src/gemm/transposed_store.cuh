// Writing a warpgroup's results transposed, for a product whose operands were swapped. A warp's 16
// rows would make runs of only 32 bytes, which are slow to write, so the four warps fill each buffer
// together.
#pragma once
#include "common/shared_tile.cuh"
#include "ptx/tma.cuh"

namespace cuspear::gemm {

template <class Out, int kPanelColumns>
struct TransposedStore {
    using Buffer = SharedTile<Out, kPanelColumns, 64>;
    Buffer buffers[2];

    // `turn` starts at 0, and `barrier` is a named one; both belong to this warpgroup. `d` holds the
    // accumulators of kPanelColumns columns, and `corner` is where they go, all 64 rows' worth.
    template <class Sum>
    INLINE void store_panel(int& turn, int barrier, const TensorMap& map, ptx::Corner corner, const Sum* d) {
        auto& buffer = buffers[turn ^= 1];
        const int thread = threadIdx.x % ptx::kWarpgroupSize, lane = ptx::lane();
        if (thread == 0) ptx::tma_store_wait<Buffer::kPanels>();
        ptx::named_sync(barrier, ptx::kWarpgroupSize);
        const int row = thread / kWarpSize * 16;
        if constexpr (kIsHalf<Out>) {
            UNROLLED_FOR (int column = 0; column < kPanelColumns; column += 16) {
                u32 words[4];
                ptx::round_fragment<Out>(words, d + column / 2);
                ptx::store_transposed_matrices(
                    buffer.address(column + lane / 16 * 8 + lane % 8, row + lane / 8 % 2 * 8), words);
            }
        } else {
            UNROLLED_FOR (int i = 0; i < kPanelColumns / 2; i++)
                *buffer.at(i / 4 * 8 + lane % 4 * 2 + i % 2, row + i / 2 % 2 * 8 + lane / 4) = d[i];
        }
        ptx::fence_shared_for_async();
        ptx::named_sync(barrier, ptx::kWarpgroupSize);
        UNROLLED_FOR (int box = 0; box < Buffer::kPanels; box++, corner.column += Buffer::kPanelColumns) {
            if (thread == 0) ptx::tma_store(map, corner, buffer.box(box));
        }
    }
};

}  // namespace cuspear::gemm

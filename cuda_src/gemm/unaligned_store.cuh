// Writing a warp's results to an `out` that TMA cannot reach. They go through shared memory, so that
// neighbouring lanes write neighbouring elements: straight from the accumulators, each sector of global
// memory would be written in four pieces.
#pragma once
#include "common/shared_tile.cuh"
#include "gemm/epilogue.cuh"

namespace cuspear::gemm {

// `d` holds the accumulators of the 16 x kColumns results at `row`, `column`. `buffer` is this warp's own.
template <class C, int kColumns>
INLINE void store_unaligned(SharedTile<typename C::Out, 16, kColumns>& buffer, const Epilogue<C>& epilogue,
                            const Job& job, int row, int column, const typename C::Sum* d) {
    const int lane = ptx::lane();
    __syncwarp();
    UNROLLED_FOR (int i = 0; i < kColumns / 2; i += 2)
        store_run<2>(buffer.at(lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2), d + i);
    __syncwarp();

    constexpr int kAcross = kColumns < kWarpSize ? kColumns : kWarpSize, kDown = kWarpSize / kAcross;
    const int x = lane % kAcross, y = lane / kAcross;
    const int rows = epilogue.m - row - y, columns = epilogue.n - column - x;
    auto* out = epilogue.out.at(job.outer + job.split, job.inner, row + y, column + x);
#pragma unroll 4  // Any more spills beside 192 accumulators.
    for (int down = 0; down < 16; down += kDown) {
        UNROLLED_FOR (int across = 0; across < kColumns; across += kAcross) {
            const auto result = *buffer.at(y + down, x + across);
            if (down < rows && across < columns) out[across * epilogue.out.stride[3]] = result;
        }
        out = ptx::advance(out, kDown * epilogue.out.stride[2]);
    }
}

}  // namespace cuspear::gemm

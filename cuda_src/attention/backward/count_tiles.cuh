// Fills a Side's `first_tiles`: a running count of the tiles of those packed sequences that
// short_sequences.cuh leaves. One block, whose warps each take a run of the sequences.
#pragma once
#include "attention/backward/side.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention::backward {

template <class C>
struct CountTilesArgs {
    Packing packing;
    View<int, 1> first_tiles;  // [count + 2]
    int most_tiles;            // Only malformed cu_seqlens give more.
};

// Over this lane and those before it. It stops at `most`, and so cannot overflow.
INLINE int running_sum(int value, int most) {
    UNROLLED_FOR (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
        if (ptx::lane() >= distance) value = min(value + earlier, most);
    }
    return value;
}

template <class C>
__global__ void __launch_bounds__(kWarpSize* kWarpSize)
    count_tiles(const __grid_constant__ CountTilesArgs<C> args) {
    __shared__ int totals[kWarpSize];
    ptx::wait_for_previous_launch();
    const int sequences = args.packing.count + 1, most = args.most_tiles;
    const int run = ceil_div(sequences, kWarpSize * kWarpSize) * kWarpSize;
    const int warp = ptx::warp(), first = warp * run + ptx::lane();
    const auto tiles_of = [&](int sequence) {
        const int length = args.packing.length(sequence);  // 0 beyond the last.
        return length > kShortKeys ? ceil_div(length, kCountedRows) : 0;
    };

    int own = 0;
#pragma unroll 4
    for (int i = 0; i < run; i += kWarpSize) own = min(own + tiles_of(first + i), most);
    own = running_sum(own, most);
    if (ptx::lane() == kWarpSize - 1) totals[warp] = own;
    if (threadIdx.x == 0) args.first_tiles.data[0] = 0;
    __syncthreads();

    int through = running_sum(ptx::lane() < warp ? totals[ptx::lane()] : 0, most);
#pragma unroll 4
    for (int i = 0; i < run; i += kWarpSize) {
        const int before = __shfl_sync(kWholeWarp, through, kWarpSize - 1);
        through = min(before + running_sum(tiles_of(first + i), most), most);
        if (first + i < sequences) args.first_tiles.data[first + i + 1] = through;
    }
}

}  // namespace cuspear::attention::backward

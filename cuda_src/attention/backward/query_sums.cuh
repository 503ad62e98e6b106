// The float sums of dq, which every block of hopper.cuh adds to, and the kernel that scales and rounds them.
#pragma once
#include "attention/backward/side.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention::backward {

// A strip lies in the order of a warp's accumulators: lane l's 4 i to 4 i + 3 are float4 number 32 i + l.
struct QuerySums {
    View<float, 1> strips;  // Row-major [batch, head, strip, 16 * channel].
    int heads, strips_per_head;

    INLINE int number(const Job& job, int head, int first_query) const {
        return (job.batch * heads + head) * strips_per_head + job.first_strip + first_query / kStripRows;
    }
    template <int kDim>
    INLINE float4* strip(int number) const {
        return reinterpret_cast<float4*>(strips.data + i64(number) * (kStripRows * ceil_div(kDim, 64) * 64));
    }
};

template <class C>
struct FinishArgs {
    View<typename C::T, 4> dq;
    QuerySums sums;
    Side side;
    Divisor tiles;
    int dim;
    float scale;
};

// A warp for each strip. Options: T, kDim, kRows.
template <class C>
__global__ void __launch_bounds__(C::kRows / kStripRows * kWarpSize)
    finish(const __grid_constant__ FinishArgs<C> args) {
    int rest = gridDim.x - 1 - blockIdx.x;  // The last sums are still in L2.
    const int tile = args.tiles.split_off(rest);
    ptx::wait_for_previous_launch();
    const Job job = args.side.template job<C::kRows, C::kRows>(tile, rest);
    const int first_row = job.first_row + ptx::warp() * kStripRows;
    if (!job.exists() || first_row >= job.rows) return;

    const float4* source =
        args.sums.template strip<C::kDim>(args.sums.number(job, job.head, first_row)) + ptx::lane();
    float sums[C::kDim / 2];
    UNROLLED_FOR (int i = 0; i < C::kDim / 8; i++)
        load_run<4>(sums + 4 * i, reinterpret_cast<const float*>(source + i * kWarpSize));
    store_strip(args.dq, job, first_row, args.dim, sums, args.scale);
}

}  // namespace cuspear::attention::backward

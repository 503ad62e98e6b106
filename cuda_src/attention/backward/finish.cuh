// Turns a gradient's float sums into its result, adding its splits in order. A warp for each strip.
//
// Options: T; kDim, the head dim rounded up to 16; kRows.
#pragma once
#include "attention/backward/gradient.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention::backward {

template <class C>
struct FinishArgs {
    Gradient<typename C::T> gradient;
    Side side;
    int splits;
};

template <class C>
__global__ void __launch_bounds__(C::kRows / kStripRows * kWarpSize)
    finish(const __grid_constant__ FinishArgs<C> args) {
    ptx::wait_for_previous_launch();
    const Job job = args.side.template job<C::kRows, 1>(gridDim.x - 1 - blockIdx.x);  // The last are in L2.
    const int first_row = job.first_row + ptx::warp() * kStripRows;
    if (!job.exists() || first_row >= job.rows) return;

    float strip[C::kDim / 2] = {};
    for (int split = 0; split < args.splits; split++)
        add_sums(strip, args.gradient.strip_sums(job, job.head, split, first_row));
    args.gradient.store_result(job, job.head, first_row, job.rows, 0, strip);
}

}  // namespace cuspear::attention::backward

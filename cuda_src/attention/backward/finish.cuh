// Turns the float sums of up to three gradients into their results, adding each one's copies in order. A warp
// for kChannels of a strip.
//
// Options: T; kDim, the head dim rounded up to 16; kRows; kChannels.
#pragma once
#include "attention/backward/gradient.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention::backward {

template <class T>
struct Unfinished {
    Gradient<T> gradient;
    Side side;
    int jobs, copies;
    // 0 if every copy is whole. Otherwise tile n of this many keys has added to copy n % copies, and only for
    // the queries that meet it.
    int keys_per_tile;
};

template <class C>
struct FinishArgs {
    Unfinished<typename C::T> dq, dk, dv;
};

template <class C>
__global__ void __launch_bounds__(C::kRows / kStripRows * kWarpSize, 4)
    finish(const __grid_constant__ FinishArgs<C> args) {
    constexpr int kSlices = C::kDim / C::kChannels, kBatch = kSlices > 1 ? 4 : 1;
    ptx::wait_for_previous_launch();
    int number = (gridDim.x - 1 - blockIdx.x) / kSlices;  // The last are in L2.
    const auto* part = &args.dq;
    while (number >= part->jobs) number -= part++->jobs;
    const Job job = part->side.template job<C::kRows, 1>(number);
    const int first_row = job.first_row + ptx::warp() * kStripRows;
    const int first_channel = blockIdx.x % kSlices * C::kChannels;
    if (!job.exists() || first_row >= job.rows) return;

    int first = 0, count = part->copies;
    if (part->keys_per_tile) {
        const int begin = part->side.visible(job, first_row).begin;
        const int end = part->side.visible(job, min(first_row + kStripRows, job.rows) - 1).end;
        first = begin / part->keys_per_tile;
        count = begin < end ? min(ceil_div(end, part->keys_per_tile) - first, count) : 0;
        first %= part->copies;
    }
    float strip[C::kChannels / 2] = {};
#pragma unroll kBatch
    for (int i = first; i < first + count; i++) {
        const int copy = i < part->copies ? i : i - part->copies;
        add_sums(strip,
                 part->gradient.strip_sums(job, job.head, copy, first_row) + first_channel * kStripRows);
    }
    part->gradient.store_result(job, job.head, first_row, job.rows, first_channel, strip);
}

}  // namespace cuspear::attention::backward

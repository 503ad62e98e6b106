// Picks the best of a row's candidates, appends it to the row's history, and advances its count.
//
// A row with no candidate records -1, and goes on with token 0. A full history is left alone.
// One warp per row.
#pragma once
#include "ptx/grid.cuh"
#include "sampling/ranks.cuh"

namespace cuspear::sampling {

template <class C>
struct RecordArgs {
    View<const u64, 2> best;
    View<int, 1> tokens, counts;
    View<int, 2> history;
    int parts, capacity;
};

template <class C>
__global__ void record(const __grid_constant__ RecordArgs<C> args) {
    ptx::wait_for_previous_launch();
    const int row = blockIdx.x;
    const int count = threadIdx.x == 0 ? *args.counts.at(row) : 0;
    u64 best = 0;
    for (int part = threadIdx.x; part < args.parts; part += kWarpSize)
        best = max(best, *args.best.at(row, part));
    const int id = id_of(warp_max(best));
    if (threadIdx.x != 0) return;
    *args.tokens.at(row) = max(id, 0);
    if (count >= 0 && count < args.capacity) *args.history.at(row, count) = id;
    *args.counts.at(row) = count + 1;
}

}  // namespace cuspear::sampling

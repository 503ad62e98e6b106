// Ends a streaming call: moves the new sums into the state and advances the positions. One thread block
// for each sequence; an empty sequence keeps its row.
#pragma once
#include "ptx/grid.cuh"
#include "swr/blocks.cuh"

namespace cuspear::swr {

struct CommitArgs {
    View<float, 4> sums;  // [sequence, y or w, head, channel]
    View<int, 1> position;
    View<const float, 4> new_sums;
    Packing packing;
    int heads, dim;
};

template <class>
__global__ void commit(const __grid_constant__ CommitArgs args) {
    ptx::wait_for_previous_launch();
    const int sequence = blockIdx.x, length = args.packing.length(sequence);
    if (length == 0) return;
    for (int i = threadIdx.x; i < args.heads * args.dim; i += blockDim.x) {
        const int head = i / args.dim, channel = i % args.dim;
        const float y = *args.new_sums.at(sequence, 0, head, channel);
        const float w = *args.new_sums.at(sequence, 1, head, channel);
        // Adding 0 turns -0 into 0, as the empty steps of a block in registers do, but not those of a box.
        *args.sums.at(sequence, 0, head, channel) = y + 0.f;
        *args.sums.at(sequence, 1, head, channel) = w + 0.f;
    }
    if (threadIdx.x == 0) *args.position.at(sequence) = (*args.position.at(sequence) + length) & (kSteps - 1);
}

}  // namespace cuspear::swr

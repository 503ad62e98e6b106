// Ends an append of several tokens: each thread advances the length of one sequence.
#pragma once
#include "common/packing.cuh"
#include "ptx/grid.cuh"
#include "rope/cache.cuh"

namespace cuspear::rope {

struct AdvanceArgs {
    Lengths lengths;
    Packing packing;
};

template <class>
__global__ void advance(const __grid_constant__ AdvanceArgs args) {
    const int sequence = blockIdx.x * blockDim.x + threadIdx.x;
    ptx::wait_for_previous_launch();
    if (sequence < args.packing.count) args.lengths.advance(sequence, args.packing.length(sequence));
}

}  // namespace cuspear::rope

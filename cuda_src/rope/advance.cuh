// Ends an append of several tokens: each thread advances the length of one sequence.
#pragma once
#include "ptx/grid.cuh"
#include "rope/cache.cuh"
#include "rope/tokens.cuh"

namespace cuspear::rope {

struct AdvanceArgs {
    Lengths lengths;
    Tokens tokens;
};

template <class>
__global__ void advance(const __grid_constant__ AdvanceArgs args) {
    const int sequence = blockIdx.x * blockDim.x + threadIdx.x;
    ptx::wait_for_previous_launch();
    if (sequence < args.tokens.sequences) args.lengths.advance(sequence, args.tokens.count(sequence));
}

}  // namespace cuspear::rope

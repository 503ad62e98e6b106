// Prepares every chunk of every head into global memory, a warp for each. This lets the whole card share
// that work when there are too few sequences and heads for the scan's blocks to fill it.
//
// Options: kWarps, kResident blocks per SM, kChunkBytes, and those of chunk_prepare.cuh.
#pragma once
#include "kda/chunk_prepare.cuh"
#include "ptx/grid.cuh"
#include "swr/blocks.cuh"

namespace cuspear::kda {

template <class C>
struct PrepareAheadArgs {
    ChunkInputs<C> inputs;
    View<u8, 3> prepared;  // [head, slot, byte]
    swr::Sequences sequences;
    int heads;
};

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, C::kResident)
    prepare_ahead(const __grid_constant__ PrepareAheadArgs<C> args) {
    using Chunk = PreparedChunk<C::kKeyDim>;
    static_assert(sizeof(Chunk) == C::kChunkBytes && swr::kSteps == kChunkTokens);
    __shared__ HeadBias<C> bias;
    __shared__ TokenMatrix scratch[C::kWarps];
    const int warp = ptx::warp();
    const int head = blockIdx.x % args.heads, slot = blockIdx.x / args.heads * C::kWarps + warp;

    ptx::wait_for_previous_launch();
    const swr::Block block = args.sequences.block_at(slot);
    const Span span = {block.batch, block.token, __popc(block.read.mask)};
    const Preparer<C> preparer(args.inputs, bias, head);
    preparer.prefetch(span);
    bias.load(args.inputs.activations, head);
    __syncthreads();
    if (span.length == 0) return;
    preparer.prepare(*reinterpret_cast<Chunk*>(args.prepared.at(head, slot)), scratch[warp], span);
}

}  // namespace cuspear::kda

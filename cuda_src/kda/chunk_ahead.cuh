// Prepares every chunk of every head into global memory, a warp for each. This lets the whole card share
// that work when there are too few sequences and heads for the scan's blocks to fill it.
//
// Options: kWarps, kResident blocks per SM, kChunkBytes, and those of chunk_prepare.cuh.
#pragma once
#include "kda/chunk_prepare.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct PrepareAheadArgs {
    ChunkInputs<C> inputs;
    View<u8, 3> prepared;  // [head, slot, byte]
    Packing packing;
    int heads;
};

// The tokens that start with the chunk in `slot`; none, if the slot is spare.
INLINE TokenRun tokens_from(const Packing& packing, int slot) {
    const int sequence = packing.find(slot, [&](int n) { return first_slot(packing, n); });
    const TokenRun run = TokenRun::of(packing, sequence);
    const int index = slot - first_slot(packing, sequence);
    return sequence < packing.count && index >= 0 && index < run.chunks() ? run.from_chunk(index)
                                                                          : TokenRun{};
}

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, C::kResident)
    prepare_ahead(const __grid_constant__ PrepareAheadArgs<C> args) {
    using Chunk = PreparedChunk<C::kKeyDim>;
    static_assert(sizeof(Chunk) == C::kChunkBytes);
    __shared__ HeadBias<C> bias;
    __shared__ TokenMatrix scratch[C::kWarps];
    const int warp = ptx::warp();
    const int head = blockIdx.x % args.heads, slot = blockIdx.x / args.heads * C::kWarps + warp;

    ptx::wait_for_previous_launch();
    const TokenRun run = tokens_from(args.packing, slot);
    const Preparer<C> preparer(args.inputs, bias, head);
    preparer.prefetch(run);
    bias.load(args.inputs.activations, head);
    __syncthreads();
    if (run.length <= 0) return;
    preparer.prepare(*reinterpret_cast<Chunk*>(args.prepared.at(head, slot)), scratch[warp], run);
}

}  // namespace cuspear::kda

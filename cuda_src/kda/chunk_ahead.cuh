// Preparing chunks ahead of the scan, in global memory. When there are too few sequences and heads for the
// scan's blocks to fill the card, the other SMs do this beside them, in the same launch.
//
// The preparing blocks wait for nobody and come first in the grid, so a scan never waits for a block that
// cannot start.
//
// Options: kWarps, kChunkBytes, and those of chunk_prepare.cuh.
#pragma once
#include "kda/chunk_prepare.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/flag.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

// A sequence's chunks lie in consecutive slots, from this one on.
INLINE int first_slot(const Packing& packing, int sequence) {
    return packing.cu_seqlens ? packing.boundary(sequence) / kChunkTokens + sequence
                              : sequence * ceil_div(packing.tokens, kChunkTokens);
}

// The tokens that start with the chunk in `slot`; none, if the slot is spare.
INLINE TokenRun tokens_from(const Packing& packing, int slot) {
    const int sequence = packing.find(slot, [&](int n) { return first_slot(packing, n); });
    const TokenRun run = TokenRun::of(packing, sequence);
    const int index = slot - first_slot(packing, sequence);
    const bool exists = sequence < packing.count && index >= 0 && index < run.chunks();
    return exists ? run.from_chunk(index) : TokenRun{};
}

template <class C>
struct Ahead {
    using Chunk = PreparedChunk<C::kKeyDim>;
    static_assert(sizeof(Chunk) == C::kChunkBytes);

    View<u8, 3> chunks;  // [slot, head, byte]
    View<int, 2> ready;  // [slot, head], zero at the launch.
    int slots;
    int blocks;  // That prepare.

    // Of one warp.
    struct Scratch {
        HeadBias<C> bias;
        TokenMatrix system;
    };

    // By each warp of the first `blocks` blocks. Spare slots get their flags too: malformed offsets can lead
    // a scan to them.
    INLINE void prepare(const ChunkInputs<C>& inputs, const Packing& packing, int heads,
                        Scratch& scratch) const {
        for (int job = blockIdx.x * C::kWarps + ptx::warp(); job < slots * heads; job += blocks * C::kWarps) {
            const int slot = job / heads, head = job % heads;
            const TokenRun run = tokens_from(packing, slot);
            if (run.length > 0) {
                const Preparer<C> preparer(inputs, scratch.bias, head);
                preparer.prefetch(run);
                scratch.bias.load(inputs.activations, head);
                __syncwarp();
                preparer.prepare(*reinterpret_cast<Chunk*>(chunks.at(slot, head)), scratch.system, run);
            }
            __syncwarp();
            if (ptx::lane() == 0) ptx::raise_flag(ready.at(slot, head));
        }
    }

    // By a warp of a scan's block.
    INLINE void fetch(Chunk& stage, int slot, int head) const {
        ptx::wait_for_flag(ready.at(slot, head));
        const u8* source = chunks.at(slot, head);
        UNROLLED_FOR (int first = 0; first < sizeof(Chunk); first += 16 * kWarpSize) {
            const int byte = first + 16 * ptx::lane();
            if (byte < sizeof(Chunk)) ptx::copy_async(ptx::shared_address(&stage) + byte, source + byte);
        }
        ptx::commit_copies();
        ptx::wait_for_copies<0>();
    }
};

struct LowerFlagsArgs {
    View<int, 1> flags;
    int count;
};

template <class C>
__global__ void lower_flags(const __grid_constant__ LowerFlagsArgs args) {
    ptx::wait_for_previous_launch();
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < args.count) *args.flags.at(index) = 0;
}

}  // namespace cuspear::kda

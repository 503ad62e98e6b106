// Preparing chunks ahead of the scan, in global memory. When there are too few sequences and heads for the
// scan's blocks to fill the card, the other SMs do this beside them, in the same launch.
//
// The preparing blocks wait for nobody and come first in the grid, so a scan never waits for a block that
// cannot start.
//
// Options: kWarps; kChunkBytes; kDirections, 2 if there are scans that go backwards too; and those of
// chunk_prepare.cuh.
#pragma once
#include "kda/chunk_prepare.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/flag.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct Ahead {
    using Chunk = ChunkOf<C>;
    static_assert(sizeof(Chunk) == C::kChunkBytes);

    View<u8, 3> chunks;  // [slot, head, byte]
    View<int, 2> ready;  // [slot, head], zero at the launch.
    int slots;
    int blocks;  // That prepare.
    Divisor sequences, heads;
    int each;  // Slots for each sequence, rounded up.

    // Of one warp.
    struct Scratch {
        HeadBias<C> bias;
        TokenMatrix system;
    };

    // The order in which the scans would ask for slots if the sequences were of one length.
    INLINE int slot_in_order(int place) const {
        const int first = sequences.split_off(place) * each;
        return first + (u32(place) % C::kDirections ? each - 1 - place / 2 : u32(place) / C::kDirections);
    }

    // By each warp of the first `blocks` blocks. Spare slots get their flags too: malformed offsets can lead
    // a scan to them.
    INLINE void prepare(const Inputs<C>& inputs, const Packing& packing, Scratch& scratch) const {
        const int jobs = sequences.value * each * heads.value;
        for (int job = blockIdx.x * C::kWarps + ptx::warp(); job < jobs; job += blocks * C::kWarps) {
            int place = job;
            const int head = heads.split_off(place), slot = slot_in_order(place);
            if (slot >= slots) continue;
            const auto [run, is_unused] = Slot<1>::at(packing, slot);
            if (run.length > 0 && !is_unused) {
                const Preparer<C> preparer = {inputs, scratch.bias, head};
                preparer.prefetch(inputs, head, run);
                scratch.bias.load(inputs.activations, head);
                __syncwarp();
                preparer.prepare(*reinterpret_cast<Chunk*>(chunks.at(slot, head)), scratch.system, run);
            }
            __syncwarp();
            if (ptx::fresh_lane() == 0) ptx::raise_flag(ready.at(slot, head));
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

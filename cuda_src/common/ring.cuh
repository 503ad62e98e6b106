// A ring of stages in shared memory that TMA fills and consumer warps empty.
#pragma once
#include "ptx/barrier.cuh"
#include "ptx/warp.cuh"

namespace cuspear {

// With kBlocks > 1, the blocks of a cluster load into each other's stages, so each waits for all consumers.
template <int kStages, int kBlocks = 1>
struct Ring {
    ptx::Barrier full[kStages];   // The producer arrives, and the stage's bytes land.
    ptx::Barrier empty[kStages];  // Each warp that read the stage arrives, from each block.

    // Each thread follows the ring with a cursor of its own, which runs on from tile to tile.
    struct Cursor {
        u32 stage = 0, parity = 0;

        INLINE void next() {
            if (++stage == kStages) stage = 0, parity ^= 1;
        }
        INLINE void skip(u32 count) {
            stage += count;
            parity ^= stage / kStages % 2;
            stage %= kStages;
        }
    };

    // By one whole warp, before a sync of the block or cluster.
    INLINE void init(int consumer_warps, int producer_warps = 1) {
        // Lanes cannot share this work: each would take its turn, with a fence for each barrier.
        if (ptx::lane() == 0) {
            UNROLLED_FOR (auto& barrier : full) barrier.init(producer_warps);
            UNROLLED_FOR (auto& barrier : empty) barrier.init(consumer_warps * kBlocks);
        }
        ptx::fence_barrier_init();
    }

    INLINE void wait_until_empty(Cursor at) { empty[at.stage].wait(at.parity ^ 1); }

    // By the producer thread. Returns the barrier that its loads must count on.
    INLINE ptx::Barrier& acquire(Cursor at, int bytes) {
        wait_until_empty(at);
        full[at.stage].arrive_expecting(bytes);
        return full[at.stage];
    }

    // By a whole producer warp that filled its part of the stage with ordinary stores.
    INLINE void publish(Cursor at) {
        __syncwarp();
        if (ptx::lane() == 0) full[at.stage].arrive();
    }

    INLINE void wait_until_full(Cursor at) { full[at.stage].wait(at.parity); }

    // By a whole consumer warp.
    INLINE void release(u32 stage) {
        if constexpr (kBlocks == 1) {
            if (ptx::lane() == 0) empty[stage].arrive();
        } else {
            if (ptx::lane() < kBlocks) empty[stage].arrive_in(ptx::lane());
        }
    }
};

// For stages that threads write and read with ordinary accesses. Every thread arrives for itself, which
// needs no sync within the warp and is the form that racecheck can follow.
template <int kStages>
struct ThreadRing : Ring<kStages> {
    using Cursor = typename Ring<kStages>::Cursor;

    INLINE void init(int consumer_warps, int producer_warps = 1) {
        Ring<kStages>::init(consumer_warps * kWarpSize, producer_warps * kWarpSize);
    }
    INLINE void publish(Cursor at) { this->full[at.stage].arrive(); }
    INLINE void release(u32 stage) { this->empty[stage].arrive(); }
};

}  // namespace cuspear

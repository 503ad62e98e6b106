// Roles within a thread block.
#pragma once
#include "common/types.cuh"

namespace cuspear::ptx {

constexpr int kWarpgroupSize = 4 * kWarpSize;

INLINE int lane() { return threadIdx.x % kWarpSize; }

// The same, but what is derived from it is worked out where it is used, and not kept in registers throughout
// a loop.
INLINE u32 fresh_lane() {
    u32 lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane % kWarpSize;
}

// The shuffle tells the compiler that the whole warp agrees, so what follows can use uniform registers.
INLINE int warp() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0); }

// True in one lane of a converged warp, the same one each time. Needs sm_90.
INLINE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// A warpgroup gives registers up, or waits to be given them. Asking for more than the block holds hangs.
template <int kRegisters>
INLINE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
INLINE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace cuspear::ptx

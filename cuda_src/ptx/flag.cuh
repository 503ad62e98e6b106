// Flags in global memory, through which one block hands data to another of the same launch.
#pragma once
#include "common/types.cuh"

namespace cuspear::ptx {

// Publishes this thread's earlier writes, and those of threads that it has synced with.
INLINE void raise_flag(int* flag) {
    asm volatile("st.release.gpu.global.s32 [%0], 1;" ::"l"(flag) : "memory");
}

INLINE void wait_for_flag(const int* flag) {
    int raised;
    do {
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
    } while (!raised);
}

// The same for a count that only rises.
INLINE void publish_count(u32* count, u32 value) {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(count), "r"(value) : "memory");
}

// Returns the count, once it is at least `least`.
INLINE u32 wait_for_count(const u32* count, u32 least) {
    u32 value;
    do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
    } while (value < least);
    return value;
}

}  // namespace cuspear::ptx

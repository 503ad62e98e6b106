// Ordering between consecutive launches.
#pragma once
#include "common/types.cuh"

namespace cuspear::ptx {

// From sm_90 on, a launch may start before the one ahead of it has ended, which hides its latency.
// So EVERY kernel must call this before it touches global memory.
INLINE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The same, but the next launch does not start until this one has ended.
INLINE void wait_for_previous_launch_and_hold_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace cuspear::ptx

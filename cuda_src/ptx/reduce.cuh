// Adding to global memory, in no set order among threads.
#pragma once
#include "ptx/address.cuh"

namespace cuspear::ptx {

// Adds floats from shared memory through the copy engine. It is a store to `commit_stores`. Needs sm_90.
INLINE void bulk_add(void* target, const void* source, int bytes) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
                 "r"(shared_address(source)), "r"(bytes)
                 : "memory");
}

// Adds one float, or from sm_90 on four neighbours.
template <int N>
INLINE void add_run(float* target, const float* values) {
    static_assert(N == 1 || N == 4);
    if constexpr (N == 1) {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(values[0]) : "memory");
    } else {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(values[0]),
                     "f"(values[1]), "f"(values[2]), "f"(values[3])
                     : "memory");
    }
}

}  // namespace cuspear::ptx

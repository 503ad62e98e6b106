// Adding to global memory, in no set order among threads. Needs sm_90.
#pragma once
#include "ptx/address.cuh"

namespace cuspear::ptx {

// Adds floats from shared memory through the copy engine. It is a store to `tma_store_wait`.
INLINE void bulk_add(void* target, const void* source, int bytes) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
        "cp.async.bulk.commit_group;" ::"l"(target),
        "r"(shared_address(source)), "r"(bytes)
        : "memory");
}

}  // namespace cuspear::ptx

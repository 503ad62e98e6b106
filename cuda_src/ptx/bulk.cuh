// The copy engine on plain runs of bytes, whose addresses and length are multiples of 16. Needs sm_90.
#pragma once
#include "ptx/tma.cuh"

namespace cuspear::ptx {

INLINE void bulk_load(void* target, const void* source, int bytes, Barrier& landed) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(target)),
        "l"(source), "r"(bytes), "r"(shared_address(&landed))
        : "memory");
}

INLINE void bulk_store(void* target, const void* source, int bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
                 "r"(shared_address(source)), "r"(bytes)
                 : "memory");
}

// Makes this thread's bulk stores since the last call into one store for `tma_store_wait`.
INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's stores have reached global memory.
INLINE void wait_until_stored() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders the copy engine's accesses to global memory with ordinary ones, such as those to a flag.
INLINE void fence_global_for_async() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace cuspear::ptx

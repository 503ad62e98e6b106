// Hopper's copy engine, on tensor maps of rank 4. One thread issues a copy of a whole box.
#pragma once
#include "ptx/barrier.cuh"

namespace cuspear::ptx {

// A box's first element, outermost axis first.
struct Corner {
    int outer, inner, row, column;
};

INLINE void prefetch(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define CUSPEAR_TMA_LOAD "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"

// The whole box counts on `landed`, zeros beyond the tensor's edges included. With kBlocks > 1 it lands at
// the same place, and counts on the same barrier, in each block of the cluster.
template <int kBlocks = 1>
INLINE void tma_load(u32 target, const TensorMap& map, Corner at, Barrier& landed) {
    if constexpr (kBlocks == 1) {
        asm volatile(CUSPEAR_TMA_LOAD " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target), "l"(&map),
                     "r"(at.column), "r"(at.row), "r"(at.inner), "r"(at.outer), "r"(shared_address(&landed))
                     : "memory");
    } else {
        asm volatile(CUSPEAR_TMA_LOAD
                     ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
                     "l"(&map), "r"(at.column), "r"(at.row), "r"(at.inner), "r"(at.outer),
                     "r"(shared_address(&landed)), "h"(u16((1 << kBlocks) - 1))
                     : "memory");
    }
}

#undef CUSPEAR_TMA_LOAD

// Each thread that wrote shared memory for TMA or wgmma to read calls this, before the barrier between them.
INLINE void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void tma_store(const TensorMap& map, Corner at, u32 source) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
        "cp.async.bulk.commit_group;" ::"l"(&map),
        "r"(at.column), "r"(at.row), "r"(at.inner), "r"(at.outer), "r"(source)
        : "memory");
}

// Waits until all but this thread's newest kPending stores have read their shared memory.
template <int kPending>
INLINE void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace cuspear::ptx

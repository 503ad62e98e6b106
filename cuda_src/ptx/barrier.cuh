// Barriers: in shared memory, named, and across a cluster. Clusters and counting bytes need sm_90.
#pragma once
#include "ptx/address.cuh"

// Before sm_90 a thread cannot sleep on a barrier, only poll it.
#if __CUDA_ARCH__ >= 900
#define CUSPEAR_BARRIER_WAIT "mbarrier.try_wait"
#else
#define CUSPEAR_BARRIER_WAIT "mbarrier.test_wait"
#endif

namespace cuspear::ptx {

// Lives in shared memory. A phase ends when its arrivals have come and the bytes it expects have landed.
struct Barrier {
    u64 state;

    INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                     : "memory");
    }
    INLINE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    INLINE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }
    // Arrives at this barrier's twin in block `rank` of the cluster.
    INLINE void arrive_in(int rank) {
        asm volatile(
            "{ .reg .u32 twin;\n"
            "mapa.shared::cluster.u32 twin, %0, %1;\n"
            "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
            "r"(rank)
            : "memory");
    }
    // Waits for the phase of this parity to end. On a new barrier, parity 1 passes at once.
    INLINE void wait(u32 parity) {
        asm volatile(
            "{ .reg .pred done;\n"
            "AGAIN: " CUSPEAR_BARRIER_WAIT
            ".parity.shared::cta.b64 done, [%0], %1;\n"
            "@!done bra AGAIN; }" ::"r"(shared_address(this)),
            "r"(parity)
            : "memory");
    }
};

#undef CUSPEAR_BARRIER_WAIT

// After Barrier::init, before the sync that lets other threads and TMA use the barriers.
INLINE void fence_barrier_init() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// Named barriers, with ids 1 to 15. `threads` counts those that sync and those that only arrive.
INLINE void named_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
INLINE void named_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The two halves of a sync of the cluster, which orders barrier set-up and not data.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Syncs every thread of a cluster of kBlocks. It orders barrier set-up and exits, not data.
template <int kBlocks>
INLINE void cluster_sync() {
    __syncthreads();
    if constexpr (kBlocks > 1) {
        cluster_arrive();
        cluster_wait();
    }
}

}  // namespace cuspear::ptx

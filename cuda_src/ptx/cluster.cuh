// Sending data to the shared memory of another block of the cluster. Needs sm_90.
#pragma once
#include "ptx/barrier.cuh"

namespace cuspear::ptx {

// Stores 16 bytes at the twin of `target` in block `rank`, and counts them on the twin of `landed`.
INLINE void send(int rank, void* target, const float (&values)[4], Barrier& landed) {
    asm volatile(
        "{ .reg .u32 target, landed;\n"
        "mapa.shared::cluster.u32 target, %1, %0;\n"
        "mapa.shared::cluster.u32 landed, %2, %0;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [target], {%3, %4, %5, %6}, [landed]; }" ::
            "r"(rank),
        "r"(shared_address(target)), "r"(shared_address(&landed)), "f"(values[0]), "f"(values[1]),
        "f"(values[2]), "f"(values[3])
        : "memory");
}

}  // namespace cuspear::ptx

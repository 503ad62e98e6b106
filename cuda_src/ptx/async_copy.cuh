// Copies from global to shared memory that a thread starts and later waits for (cp.async).
#pragma once
#include "common/types.cuh"

namespace cuspear::ptx {

INLINE void copy_async(u32 target, const void* source) {  // 16 bytes.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

INLINE void copy_word_async(u32 target, const void* source) {  // 4 bytes.
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

// Reads the first `valid_bytes` at `source`, and fills the rest of the kBytes with zeros.
template <int kBytes>
INLINE void copy_async(u32 target, const void* source, int valid_bytes) {
    if constexpr (kBytes == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                     "r"(valid_bytes)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(kBytes),
                     "r"(valid_bytes)
                     : "memory");
    }
}

// Copies all of the kBytes, or if `wanted` is 0 reads nothing and writes zeros. It takes only a predicate,
// and ptxas sets several at once from the bits of a mask.
template <int kBytes>
INLINE void copy_async_or_zero(u32 target, const void* source, u32 wanted) {
    if constexpr (kBytes == 16) {
        asm volatile(
            "{ .reg .pred p;\nsetp.eq.u32 p, %2, 0;\ncp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
                target),
            "l"(source), "r"(wanted)
            : "memory");
    } else {
        asm volatile(
            "{ .reg .pred p;\nsetp.eq.u32 p, %3, 0;\ncp.async.ca.shared.global.L2::128B [%0], [%1], %2, p; }" ::
                "r"(target),
            "l"(source), "n"(kBytes), "r"(wanted)
            : "memory");
    }
}

// The same for 16 bytes, by way of L1.
INLINE void copy_async_cached_or_zero(u32 target, const void* source, u32 wanted) {
    asm volatile(
        "{ .reg .pred p;\nsetp.eq.u32 p, %2, 0;\ncp.async.ca.shared.global [%0], [%1], 16, p; }" ::"r"(
            target),
        "l"(source), "r"(wanted)
        : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest kPending committed groups.
template <int kPending>
INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace cuspear::ptx

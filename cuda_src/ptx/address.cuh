// Addresses, and hints to the caches.
#pragma once
#include "common/types.cuh"

namespace cuspear::ptx {

// `pointer + elements` in global memory, as one addition. In an unrolled loop the compiler would otherwise
// rebuild each address with 64-bit multiplications, and keep them all in registers.
template <class T>
INLINE T* advance(T* pointer, i64 elements) {
    asm volatile("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(elements * i64(sizeof(T))));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// For a pointer that a loop carries. After a constant addition, ptxas may keep its halves in registers that
// are not a pair, and move them at each use. A factor that it cannot see prevents that: blockDim.y must be 1.
template <class T>
INLINE void advance_in_place(T*& pointer, u32 bytes) {
    asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(blockDim.y), "r"(bytes));
}

// 16 bytes that will not be read again, and so should take no room in L1.
INLINE void load_once(u32 (&words)[4], const void* pointer) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(pointer));
}

// The same pointer to global memory. The compiler would otherwise put off its arithmetic until its first use.
template <class T>
INLINE T* computed_now(T* pointer) {
    asm volatile("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

constexpr int kCacheLineBytes = 128;

INLINE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// By one thread, for aligned runs of 16 bytes. Before sm_90 it does nothing.
INLINE void prefetch_range_to_l2(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

}  // namespace cuspear::ptx

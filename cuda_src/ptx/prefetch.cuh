// Hints to the caches.
#pragma once
#include "common/types.cuh"

namespace cuspear::ptx {

constexpr int kCacheLineBytes = 128;

INLINE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace cuspear::ptx

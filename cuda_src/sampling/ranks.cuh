// Logits as unsigned integers in the same order, and the largest of such integers.
#pragma once
#include "common/types.cuh"

namespace cuspear::sampling {

constexpr u32 kSignBit = 0x80000000, kMinusInfinityBits = 0xff800000;
constexpr u32 kLowestRank = ~kMinusInfinityBits;

// NaN becomes -inf, so that it is never drawn, and -0 becomes 0.
INLINE float tidied(float logit) { return fmaxf(logit, __uint_as_float(kMinusInfinityBits)) + 0.f; }

INLINE u32 rank_of(float tidy) {
    const u32 bits = __float_as_uint(tidy);
    return bits & kSignBit ? ~bits : bits | kSignBit;
}

INLINE float value_of(u32 rank) { return __uint_as_float(rank & kSignBit ? rank ^ kSignBit : ~rank); }

// A token in the running. The largest has the highest score and, among equals, the lowest id.
INLINE u64 candidate(float score, int id) { return u64(rank_of(score)) << 32 | ~u32(id); }

// -1 if its score is -inf.
INLINE int id_of(u64 candidate) { return u32(candidate >> 32) > kLowestRank ? int(~u32(candidate)) : -1; }

template <class Word>
INLINE Word warp_max(Word value) {
    UNROLLED_FOR (int distance = kWarpSize / 2; distance > 0; distance /= 2)
        value = max(value, __shfl_xor_sync(kWholeWarp, value, distance));
    return value;
}

// A kernel may call it once.
template <int kThreads, class Word>
INLINE Word block_max(Word value) {
    constexpr int kWarps = kThreads / kWarpSize;
    __shared__ Word largest[kWarps];
    value = warp_max(value);
    if (threadIdx.x % kWarpSize == 0) largest[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return warp_max(largest[threadIdx.x % kWarps]);
}

}  // namespace cuspear::sampling

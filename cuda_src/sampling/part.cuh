// The logits of one thread block: blockIdx.x is the row and blockIdx.y the part of it.
//
// Options: T; kThreads; kPerThread.
#pragma once
#include "common/pack.cuh"
#include "sampling/ranks.cuh"

namespace cuspear::sampling {

template <class C>
struct Part {
    typename C::T raw[C::kPerThread];  // Still on their way from memory.

    // Past the row's end come logits of -inf.
    INLINE Part(const View<const typename C::T, 2>& logits, int vocab_size) {
        const auto padding = convert<typename C::T>(value_of(kLowestRank));
        UNROLLED_FOR (int i = 0; i < C::kPerThread; i++)
            raw[i] = id(i) < vocab_size ? *logits.at(blockIdx.x, id(i)) : padding;
    }

    static INLINE int id(int i) { return (blockIdx.y * C::kPerThread + i) * C::kThreads + threadIdx.x; }
    INLINE float logit(int i) const { return tidied(convert<float>(raw[i])); }
};

}  // namespace cuspear::sampling

// Sums over groups of threads. Every thread of a group gets the same bits, and all must take part.
#pragma once
#include "common/types.cuh"

namespace cuspear {

// Over kLanes lanes of a warp that lie kStride apart. Both are powers of two.
template <int kLanes, int kStride = 1>
INLINE float lane_sum(float value) {
    static_assert(kLanes * kStride <= kWarpSize);
    UNROLLED_FOR (int distance = kLanes / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(kWholeWarp, value, distance * kStride);
    return value;
}

// Over kThreads neighbouring threads, a power of two. More than a warp must be the whole block.
// Each of `values` becomes its own sum.
template <int kThreads, int N>
INLINE void group_sums(float (&values)[N]) {
    UNROLLED_FOR (float& value : values)
        value = lane_sum<(kThreads < kWarpSize ? kThreads : kWarpSize)>(value);
    if constexpr (kThreads > kWarpSize) {
        constexpr int kWarps = kThreads / kWarpSize;
        __shared__ float sums[N][kWarps];
        __syncthreads();  // Earlier sums may still be being read.
        UNROLLED_FOR (int i = 0; i < N; i++) {
            if (threadIdx.x % kWarpSize == 0) sums[i][threadIdx.x / kWarpSize] = values[i];
        }
        __syncthreads();
        UNROLLED_FOR (int i = 0; i < N; i++) values[i] = lane_sum<kWarps>(sums[i][threadIdx.x % kWarps]);
    }
}

template <int kThreads>
INLINE float group_sum(float value) {
    float values[] = {value};
    group_sums<kThreads>(values);
    return values[0];
}

}  // namespace cuspear

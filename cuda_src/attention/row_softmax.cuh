// The softmax of one row by one thread block, for the kernels that store their scores.
#pragma once
#include "common/types.cuh"

namespace cuspear::attention {

// The softmax denominator of some scores, as total * exp(peak), which cannot overflow.
struct Denominator {
    float peak, total;

    static INLINE Denominator of_nothing() { return {__int_as_float(0xff800000), 0.f}; }

    INLINE void add(Denominator other) {
        const float ratio = peak == other.peak ? 1.f : __expf(-fabsf(peak - other.peak));
        total = other.peak > peak ? total * ratio + other.total : other.total * ratio + total;
        peak = fmaxf(peak, other.peak);
    }

    INLINE void add_other_lanes() {
        UNROLLED_FOR (int step = 1; step < kWarpSize; step *= 2)
            add({__shfl_xor_sync(kWholeWarp, peak, step), __shfl_xor_sync(kWholeWarp, total, step)});
    }
};

// weights[j] = exp(score(j)) over the sum of those, for j < count. score(j) may read weights[j].
template <class Score>
INLINE void row_softmax(float* weights, int count, Score score) {
    __shared__ Denominator of_warp[kWarpSize];
    auto sum = Denominator::of_nothing();
#pragma unroll 4
    for (int j = threadIdx.x; j < count; j += blockDim.x) sum.add({score(j), 1.f});
    sum.add_other_lanes();
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = sum;
    __syncthreads();

    sum = Denominator::of_nothing();
    for (int warp = 0; warp < blockDim.x / kWarpSize; warp++) sum.add(of_warp[warp]);
    const float share = 1.f / sum.total;
#pragma unroll 4
    for (int j = threadIdx.x; j < count; j += blockDim.x) weights[j] = __expf(score(j) - sum.peak) * share;
}

}  // namespace cuspear::attention

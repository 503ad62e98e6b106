// The loss of each row, log(sum(exp(logits - peak))) + peak - logits[target], from one read of the logits.
//
// A thread keeps a running peak and the sum below it. The peak starts finite, so -inf never meets itself.
// Options: those of row.cuh; kSliced, if blocks share a row, which `mean_of_slices` then ends.
#pragma once
#include "common/group_sum.cuh"
#include "loss/row.cuh"
#include "ptx/grid.cuh"

namespace cuspear::loss {

template <class C>
struct ForwardArgs {
    Problem<C> problem;
    View<float, 2> softmax;  // [row, (peak, sum)], for the backward pass.
    // [thread block, (loss, count)], summed over its rows that are not ignored. With kSliced, see mean.cuh.
    View<float, 2> terms;
};

constexpr float kLowest = -3.4028235e38f;

// As group_sum.
template <int kThreads>
INLINE float group_max(float value) {
    UNROLLED_FOR (int distance = min(kThreads, kWarpSize) / 2; distance > 0; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, distance));
    if constexpr (kThreads > kWarpSize) {
        __shared__ float peaks[kThreads / kWarpSize];
        if (threadIdx.x % kWarpSize == 0) peaks[threadIdx.x / kWarpSize] = value;
        __syncthreads();
        UNROLLED_FOR (float peak : peaks) value = fmaxf(value, peak);
    }
    return value;
}

// Saves a row's softmax, and gives its (loss, count) unless it is ignored.
INLINE void end_row(float peak, float sum, float chosen, bool is_ignored, float* softmax, float (&terms)[2]) {
    const float saved[] = {is_ignored ? 0.f : peak, is_ignored ? 1.f : sum};
    store_run<2>(softmax, saved);
    if (!is_ignored) terms[0] = peak - chosen + logf(sum), terms[1] = 1.f;
}

template <class C>
__global__ void __launch_bounds__(C::kThreads) forward(const __grid_constant__ ForwardArgs<C> args) {
    ptx::wait_for_previous_launch();
    const Row<C> row(args.problem);
    const float chosen = row.target < 0 ? quiet_nan() : convert<float>(row.logits[row.target]);

    float peak = kLowest, sum = 0.f;
    row.for_each_edge([&](int column) {
        const float logit = convert<float>(row.logits[column]), earlier_peak = peak;
        peak = fmaxf(peak, logit);
        sum = fmaf(sum, exp_below(peak, earlier_peak), exp_below(peak, logit));
    });
    row.for_each_batch([&](const auto& packs, int) {
        const float earlier_peak = peak;
        UNROLLED_FOR (const auto& pack : packs) {
            UNROLLED_FOR (int i = 0; i < C::kWidth; i++) peak = fmaxf(peak, pack[i]);
        }
        float added = 0.f;
        UNROLLED_FOR (const auto& pack : packs) {
            UNROLLED_FOR (int i = 0; i < C::kWidth; i++) added += exp_below(peak, pack[i]);
        }
        sum = fmaf(sum, exp_below(peak, earlier_peak), added);
    });
    const float row_peak = group_max<C::kRowThreads>(peak);
    sum = group_sum<C::kRowThreads>(sum * exp_below(row_peak, peak));

    if constexpr (C::kSliced) {
        const float slice[] = {row_peak, sum, chosen, row.is_ignored ? 0.f : 1.f};
        if (threadIdx.x == 0) store_run<4>(args.terms.at(row.index * gridDim.y + blockIdx.y), slice);
    } else {
        float terms[2] = {};
        if (row.thread() == 0 && row.exists)
            end_row(row_peak, sum, chosen, row.is_ignored, args.softmax.at(row.index), terms);
        if constexpr (C::kRowThreads < C::kThreads) group_sums<C::kThreads>(terms);
        if (threadIdx.x == 0) store_run<2>(args.terms.at(blockIdx.x), terms);
    }
}

}  // namespace cuspear::loss

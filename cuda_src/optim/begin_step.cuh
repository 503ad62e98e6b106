// Counts a step of AdamW and works out its Factors, on the device so that a graph can replay it.
//
// One block, which adds the chunks' sums of squares in a fixed order. Options: kThreads.
#pragma once
#include "common/group_sum.cuh"
#include "optim/batch.cuh"
#include "ptx/grid.cuh"

namespace cuspear::optim {

struct BeginStepArgs {
    View<const float, 1> sums;
    View<float, 1> norm;  // Optional: without it nothing is clipped.
    View<const float, 1> rate;
    View<int, 1> step;
    View<float, 1> factors;
    int sum_count;
    float max_norm;
    float first_weight, second_weight;  // 1 - beta, which float holds more exactly than beta.
};

INLINE float bias_correction(float weight, int step) { return -1.f / expm1f(step * log1pf(-weight)); }

template <class C>
__global__ void __launch_bounds__(C::kThreads) begin_step(const __grid_constant__ BeginStepArgs args) {
    ptx::wait_for_previous_launch();
    float total = 0.f;
#pragma unroll 8
    for (int i = threadIdx.x; i < args.sum_count; i += C::kThreads) total += args.sums.data[i];
    const float norm = sqrtf(group_sum<C::kThreads>(total));
    if (threadIdx.x != 0) return;

    const bool is_finite = norm - norm == 0.f;
    const int step = *args.step.data += is_finite;
    if (args.norm) *args.norm.data = norm;
    *reinterpret_cast<Factors*>(args.factors.data) = {
        args.norm ? fminf(args.max_norm / (norm + 1e-6f), 1.f) : 1.f,
        *args.rate.data,
        bias_correction(args.first_weight, step),
        bias_correction(args.second_weight, step),
        float(!is_finite),
    };
}

}  // namespace cuspear::optim

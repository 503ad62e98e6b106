// The mean of the rows' losses, by one block and in a fixed order. Options: kThreads.
#pragma once
#include "loss/forward.cuh"

namespace cuspear::loss {

struct MeanArgs {
    View<float, 1> loss, count;
    View<const float, 2> terms;  // [part, (loss, the rows that count)]
    int parts;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) mean(const __grid_constant__ MeanArgs args) {
    ptx::wait_for_previous_launch();
    float total = 0.f, count = 0.f;
#pragma unroll 8
    for (i64 part = threadIdx.x; part < args.parts; part += C::kThreads) {
        const auto term = Pack<float, 2>::load(args.terms.at(part));
        total += term[0];
        count += term[1];
    }
    total = group_sum<C::kThreads>(total);
    count = group_sum<C::kThreads>(count);
    if (threadIdx.x > 0) return;
    *args.loss.data = total / count;
    *args.count.data = count;
}

struct MeanOfSlicesArgs {
    View<float, 1> loss, count;
    View<float, 2> softmax;
    View<const float, 2> terms;  // [row * slices + slice, (peak, sum, the target's logit, whether it counts)]
    int rows, slices;
};

// The same after a launch with kSliced. Each row has a group of kRowThreads, which joins its slices first.
template <class C>
__global__ void __launch_bounds__(C::kThreads) mean_of_slices(const __grid_constant__ MeanOfSlicesArgs args) {
    const int row = threadIdx.x / C::kRowThreads, thread = threadIdx.x % C::kRowThreads;
    ptx::wait_for_previous_launch();
    float peak = kLowest, sum = 0.f;
    Pack<float, 4> term = {};
    for (int slice = thread; row < args.rows && slice < args.slices; slice += C::kRowThreads) {
        term = term.load(args.terms.at(row * args.slices + slice));
        const float earlier_peak = peak;
        peak = fmaxf(peak, term[0]);
        sum = fmaf(sum, exp_below(peak, earlier_peak), term[1] * exp_below(peak, term[0]));
    }
    const float row_peak = group_max<C::kRowThreads>(peak);
    sum = group_sum<C::kRowThreads>(sum * exp_below(row_peak, peak));
    float terms[2] = {};
    if (thread == 0 && row < args.rows)
        end_row(row_peak, sum, term[2], !term[3], args.softmax.at(row), terms);
    group_sums<C::kThreads>(terms);
    if (threadIdx.x > 0) return;
    *args.loss.data = terms[0] / terms[1];
    *args.count.data = terms[1];
}

}  // namespace cuspear::loss

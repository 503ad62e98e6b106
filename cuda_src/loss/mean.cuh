// The mean of the rows' losses, by one block and in a fixed order. Options: kThreads.
#pragma once
#include "common/group_sum.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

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

}  // namespace cuspear::loss

// total += grad, for a parameter that has several names and a gradient under each.
//
// Options: the type Grad.
#pragma once
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::optim {

template <class C>
struct AccumulateArgs {
    View<float, 1> total;
    View<const typename C::Grad, 1> grad;
    int size;
};

template <class C>
__global__ void accumulate(const __grid_constant__ AccumulateArgs<C> args) {
    ptx::wait_for_previous_launch();
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < args.size) *args.total.at(i) += convert<float>(*args.grad.at(i));
}

}  // namespace cuspear::optim

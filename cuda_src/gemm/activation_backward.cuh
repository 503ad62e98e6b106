// The gradient of a linear layer's sums, from that of its activated result. A thread makes kRun columns.
//
//     dsum = dy * Activation'(sum);    or if kGated,  dgate = dy * up * Activation'(gate),  dup = dy *
//     Activation(gate)
//
// Options: T, Sum, Activation, kGated, kRun.
#pragma once
#include "common/activation.cuh"
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::gemm {

template <class C>
struct ActivationBackwardArgs {
    View<typename C::T, 2> dsums;
    View<const typename C::Sum, 2> sums;
    View<const typename C::T, 2> dy;
    int m, n;
};

template <class C>
__global__ void activation_backward(const __grid_constant__ ActivationBackwardArgs<C> args) {
    u64 row = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 column = split_off(row, args.n / C::kRun) * C::kRun;
    ptx::wait_for_previous_launch();
    if (row >= args.m) return;

    float sum[C::kRun], dy[C::kRun], result[C::kRun];
    load_run<C::kRun>(sum, args.sums.at(i64(row), column));
    load_run<C::kRun>(dy, args.dy.at(i64(row), column));
    if constexpr (C::kGated) {
        float up[C::kRun];
        load_run<C::kRun>(up, args.sums.at(i64(row), args.n + column));
        UNROLLED_FOR (int i = 0; i < C::kRun; i++) {
            result[i] = dy[i] * C::Activation::value(sum[i]);
            dy[i] *= up[i];
        }
        store_run<C::kRun>(args.dsums.at(i64(row), args.n + column), result);
    }
    UNROLLED_FOR (int i = 0; i < C::kRun; i++) result[i] = dy[i] * C::Activation::slope(sum[i]);
    store_run<C::kRun>(args.dsums.at(i64(row), column), result);
}

}  // namespace cuspear::gemm

// y = Activation(gate) * up, from the sums [gate, up] of a gated product that training has kept.
//
// A thread makes kRun columns. Options: T, Activation, kRun.
#pragma once
#include "common/activation.cuh"
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::gemm {

template <class C>
struct GateArgs {
    View<typename C::T, 2> y;
    View<const typename C::T, 2> sums;
    int m, n;
};

template <class C>
__global__ void gate(const __grid_constant__ GateArgs<C> args) {
    u64 row = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 column = split_off(row, args.n / C::kRun) * C::kRun;
    ptx::wait_for_previous_launch();
    if (row >= args.m) return;

    const auto gates = Pack<typename C::T, C::kRun>::load(args.sums.at(i64(row), column));
    const auto ups = Pack<typename C::T, C::kRun>::load(args.sums.at(i64(row), args.n + column));
    float results[C::kRun];
    UNROLLED_FOR (int i = 0; i < C::kRun; i++) results[i] = C::Activation::value(gates[i]) * ups[i];
    store_run<C::kRun>(args.y.at(i64(row), column), results);
}

}  // namespace cuspear::gemm

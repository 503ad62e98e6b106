// Adds up the parts of a product whose K was split, in order, and applies the epilogue. With no parts, this
// is the whole of a product with K = 0. A thread makes kRun columns.
//
// Options: kThreads; kDepth, the parts that a thread loads at once; those of epilogue.cuh.
#pragma once
#include "gemm/epilogue.cuh"
#include "ptx/grid.cuh"

namespace cuspear::gemm {

template <class C>
struct FinishArgs {
    View<const typename C::Sum, 4> parts;  // [split, batch, row, column]
    Epilogue<C> epilogue;
    int splits, outer, inner;
};

// Asking for only one block on an SM frees the compiler to put all kDepth loads before the first addition.
template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) finish(const __grid_constant__ FinishArgs<C> args) {
    constexpr int kHalves = C::kGated ? 2 : 1;
    const Epilogue<C>& epilogue = args.epilogue;
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const int column = split_off(index, epilogue.n / C::kRun) * C::kRun, row = split_off(index, epilogue.m);
    const int inner = split_off(index, args.inner);
    ptx::wait_for_previous_launch();
    if (index >= args.outer) return;

    typename C::Sum sums[kHalves][C::kRun];
    UNROLLED_FOR (int half = 0; half < kHalves; half++) {
        UNROLLED_FOR (int i = 0; i < C::kRun; i++) sums[half][i] = epilogue.start(column + i, half);
        const auto* next = args.parts.at(0, inner, row) + half * epilogue.n + column;
#pragma unroll 1
        for (int left = args.splits; left > 0; left -= C::kDepth) {
            typename C::Sum parts[C::kDepth][C::kRun] = {};
            UNROLLED_FOR (int split = 0; split < C::kDepth; split++, next += args.parts.stride[0]) {
                if (split < left) load_run<C::kRun>(parts[split], next);
            }
            UNROLLED_FOR (const auto& part : parts) {
                UNROLLED_FOR (int i = 0; i < C::kRun; i++) sums[half][i] += part[i];
            }
        }
    }
    const auto line = epilogue.row({.outer = int(index), .inner = inner}, row);
    line.template finish<C::kRun>(column, sums[0], sums[kHalves - 1]);
    line.template store<C::kRun>(column, sums[0]);
}

}  // namespace cuspear::gemm

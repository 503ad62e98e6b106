// y = silu(min(gate, limit)) * clamp(up, -limit, limit), where a row of x is [gate, up]. NaN stays NaN.
//
// Options: T; kWidth, the columns of a thread.
#pragma once
#include "common/activation.cuh"
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::tower {

template <class C>
struct LimitedSwigluArgs {
    View<typename C::T, 2> y;
    View<const typename C::T, 2> x;
    int rows, columns;  // Of y.
    float limit;
};

template <class C>
__global__ void limited_swiglu(const __grid_constant__ LimitedSwigluArgs<C> args) {
    constexpr int kWidth = C::kWidth;
    u64 row = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 column = split_off(row, args.columns / kWidth) * kWidth;
    ptx::wait_for_previous_launch();
    if (row >= args.rows) return;

    const auto gate = Pack<typename C::T, kWidth>::load(args.x.at(row) + column);
    const auto up = Pack<typename C::T, kWidth>::load(args.x.at(row) + column + args.columns);
    const auto capped = [&](float value) { return ptx::min_or_nan(value, args.limit); };
    float results[kWidth];
    UNROLLED_FOR (int i = 0; i < kWidth; i++)
        results[i] = Silu::value(capped(gate[i])) * capped(-capped(-up[i]));
    store_run<kWidth>(args.y.at(row) + column, results);
}

}  // namespace cuspear::tower

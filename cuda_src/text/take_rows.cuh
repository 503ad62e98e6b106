// y[i] = x[rows[i]], or zeros where that is no row of x.
//
// Options: T; kWidth, the columns of a thread.
#pragma once
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::text {

template <class C>
struct TakeRowsArgs {
    View<typename C::T, 2> y;
    View<const typename C::T, 2> x;
    View<const int, 1> rows;
    int y_rows, x_rows, columns;
};

template <class C>
__global__ void take_rows(const __grid_constant__ TakeRowsArgs<C> args) {
    using Run = Pack<typename C::T, C::kWidth>;
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 column = split_off(index, args.columns / C::kWidth) * C::kWidth;
    ptx::wait_for_previous_launch();
    if (index >= args.y_rows) return;
    const int row = *args.rows.at(index);
    (u32(row) < u32(args.x_rows) ? Run::load(args.x.at(row, column)) : Run{}).store(args.y.at(index, column));
}

}  // namespace cuspear::text

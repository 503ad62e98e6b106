// target[g, :] = the sum of rows g * rows_per_group onwards of source, in float and in a fixed order.
//
// A thread sums kWidth columns of every kRows-th row; the block then adds its kRows partial sums.
// One launch can sum two arrays of as many rows. Options: To, From, kWidth; the block is kColumns x kRows
// threads.
#pragma once
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::array {

template <class C>
struct SumRowsArgs {
    struct Arrays {
        View<typename C::To, 2> target;
        View<const typename C::From, 2> source;
        int columns;
    } first, second;  // By blockIdx.z.
    int rows, rows_per_group;
};

template <class C>
__global__ void __launch_bounds__(C::kColumns* C::kRows)
    sum_rows(const __grid_constant__ SumRowsArgs<C> args) {
    __shared__ float partial[C::kWidth][C::kRows][C::kColumns];
    const auto& arrays = blockIdx.z ? args.second : args.first;
    const i64 column = (i64(blockIdx.x) * C::kColumns + threadIdx.x) * C::kWidth;
    const i64 first = i64(blockIdx.y) * args.rows_per_group;
    const i64 end = column < arrays.columns ? min(first + args.rows_per_group, i64(args.rows)) : 0;
    ptx::wait_for_previous_launch();

    float sum[C::kWidth] = {};
#pragma unroll 8
    for (i64 row = first + threadIdx.y; row < end; row += C::kRows) {
        const auto values = Pack<typename C::From, C::kWidth>::load(arrays.source.at(row, column));
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) sum[i] += values[i];
    }
    UNROLLED_FOR (int i = 0; i < C::kWidth; i++) partial[i][threadIdx.y][threadIdx.x] = sum[i];
    __syncthreads();

    if (column >= arrays.columns) return;
    for (int i = threadIdx.y; i < C::kWidth; i += C::kRows) {
        float total = 0.f;
        UNROLLED_FOR (int row = 0; row < C::kRows; row++) total += partial[i][row][threadIdx.x];
        *arrays.target.at(blockIdx.y, column + i) = convert<typename C::To>(total);
    }
}

}  // namespace cuspear::array

// target = source, converted, where one is contiguous along the rows and the other along the columns.
// A tile goes through shared memory, so that both are accessed in runs.
// Options: To, From; the tile's kSide, and kThreadRows of kSide threads.
#pragma once
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::array {

template <class C>
struct TransposeArgs {
    View<typename C::To, 3> target;          // [batch, row, column], columns contiguous.
    View<const typename C::From, 3> source;  // Rows contiguous.
    int rows, columns;
};

template <class C>
__global__ void __launch_bounds__(C::kSide* C::kThreadRows)
    transpose(const __grid_constant__ TransposeArgs<C> args) {
    using To = typename C::To;
    __shared__ To tile[C::kSide][C::kSide + ceil_div(4, sizeof(To))];  // Padded by one bank.
    u64 batch = blockIdx.x;
    const int column = split_off(batch, ceil_div(args.columns, C::kSide)) * C::kSide;
    const int row = split_off(batch, ceil_div(args.rows, C::kSide)) * C::kSide;
    const int x = threadIdx.x, y = threadIdx.y;
    ptx::wait_for_previous_launch();

    const auto* source = args.source.at(i64(batch), row + x, column + y);
    const int columns = row + x < args.rows ? args.columns - column - y : 0;
    typename C::From values[C::kSide / C::kThreadRows] = {};
    UNROLLED_FOR (int i = 0; i < C::kSide; i += C::kThreadRows) {
        if (i < columns) values[i / C::kThreadRows] = source[i * args.source.stride[2]];
    }
    UNROLLED_FOR (int i = 0; i < C::kSide; i += C::kThreadRows)
        tile[x][y + i] = convert<To>(values[i / C::kThreadRows]);
    __syncthreads();

    To* target = args.target.at(i64(batch), row + y, column + x);
    const int rows = column + x < args.columns ? args.rows - row - y : 0;
    UNROLLED_FOR (int i = 0; i < C::kSide; i += C::kThreadRows) {
        if (i < rows) target[i * args.target.stride[1]] = tile[y + i][x];
    }
}

}  // namespace cuspear::array

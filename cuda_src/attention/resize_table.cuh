// Linear interpolation of a table of A rows to B: row i samples position (i + 0.5) A / B - 0.5, clamped to
// the table. One thread block for each new row, and one thread for each column.
//
// Options: To, From.
#pragma once
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention {

template <class C>
struct ResizeTableArgs {
    View<typename C::To, 2> target;
    View<const typename C::From, 2> source;
    int source_rows;
};

template <class C>
__global__ void resize_table(const __grid_constant__ ResizeTableArgs<C> args) {
    // The position as an exact fraction.
    const i64 numerator = max((2ll * blockIdx.x + 1) * args.source_rows - gridDim.x, 0ll);
    const i64 denominator = 2ll * gridDim.x;
    const int below = numerator / denominator, above = min(below + 1, args.source_rows - 1);
    const float share = float(numerator % denominator) / float(denominator);
    ptx::wait_for_previous_launch();

    const float low = convert<float>(*args.source.at(below, threadIdx.x));
    const float high = convert<float>(*args.source.at(above, threadIdx.x));
    *args.target.at(blockIdx.x, threadIdx.x) = convert<typename C::To>(low + share * (high - low));
}

}  // namespace cuspear::attention

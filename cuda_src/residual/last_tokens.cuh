// y[n, :] = the last token of packed sequence n of x, or zeros if that sequence is empty.
//
// One block per sequence. Options: T.
#pragma once
#include "common/packing.cuh"
#include "ptx/grid.cuh"

namespace cuspear::residual {

template <class C>
struct LastTokensArgs {
    View<const typename C::T, 2> x;
    View<typename C::T, 2> y;
    Packing packing;
    int columns;
};

template <class C>
__global__ void last_tokens(const __grid_constant__ LastTokensArgs<C> args) {
    ptx::wait_for_previous_launch();
    const int sequence = blockIdx.x;
    const Span span = args.packing.span(sequence);
    for (i64 column = threadIdx.x; column < args.columns; column += blockDim.x)
        *args.y.at(sequence, column) =
            span.end > span.begin ? *args.x.at(span.end - 1, column) : typename C::T{};
}

}  // namespace cuspear::residual

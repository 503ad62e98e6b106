// y[token, :] = weight[ids[token], :], or NaN if the id names no row. Options: T, Id, kWidth.
#pragma once
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::embedding {

template <class C>
struct GatherArgs {
    View<typename C::T, 2> y;
    View<const typename C::T, 2> weight;
    View<const typename C::Id, 1> ids;
    int tokens, count, dim;
};

template <class C>
__global__ void gather(const __grid_constant__ GatherArgs<C> args) {
    u64 token = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 column = split_off(token, args.dim / C::kWidth) * C::kWidth;
    ptx::wait_for_previous_launch();
    if (token >= args.tokens) return;

    const i64 id = *args.ids.at(i64(token));
    Pack<typename C::T, C::kWidth> values = {};
    if (id >= 0 && id < args.count) {
        values = values.load(args.weight.at(id, column));
    } else {
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) values.set(i, quiet_nan());
    }
    values.store(args.y.at(i64(token), column));
}

}  // namespace cuspear::embedding

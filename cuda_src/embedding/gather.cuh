// y[token, :] = weight[ids[token], :], or `missing` if the id names no row. Options: T, Id, kRuns, kWidth.
#pragma once
#include "common/pack.cuh"
#include "common/runs.cuh"
#include "ptx/grid.cuh"

namespace cuspear::embedding {

template <class C>
struct GatherArgs {
    View<typename C::T, 2> y;
    View<const typename C::T, 2> weight;
    View<const typename C::Id, 1> ids;
    RowShare share;
    int tokens, count;
    float missing;
};

template <class C>
__global__ void gather(const __grid_constant__ GatherArgs<C> args) {
    using Values = Pack<typename C::T, C::kWidth>;
    const Runs<C::kRuns, C::kWidth> runs(args.share);
    const i64 token = runs.row;
    ptx::wait_for_previous_launch();
    if (token >= args.tokens) return;

    const i64 id = *args.ids.at(token);
    Values values[C::kRuns] = {};
    UNROLLED_FOR (Values& run : values) {
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) run.set(i, args.missing);
    }
    if (id >= 0 && id < args.count)
        runs.for_each([&](int run, int column) { values[run] = Values::load(args.weight.at(id, column)); });
    runs.for_each([&](int run, int column) { values[run].store(args.y.at(token, column)); });
}

}  // namespace cuspear::embedding

// sum = x + update, rounded;  y = sum / sqrt(mean(sum^2) + eps) * weight, over the last axis.
//
// y comes from the rounded sum, so the gradient of a plain norm of `sum` is the gradient of y.
// Options: those of norm/row.cuh.
#pragma once
#include "norm/row.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"

namespace cuspear::residual {

template <class C>
struct AddAndNormArgs {
    View<const typename C::T, 4> x, update;
    View<const typename C::T, 1> weight;
    View<typename C::T, 4> sum, y;
    norm::Rows rows;
    float eps;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) add_and_norm(const __grid_constant__ AddAndNormArgs<C> args) {
    using Values = Pack<typename C::T, C::kWidth>;
    const norm::Place<C> place(args.rows);
    ptx::wait_for_previous_launch();
    const norm::Row<C, typename C::T> x(place, place.row_of(args.x));
    const norm::Row<C, typename C::T> update(place, place.row_of(args.update));
    const auto sums_at = [&](int pack, int column) {
        const Values first = x.at(pack, column), second = update.at(pack, column);
        Values sums{};
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) sums.set(i, first[i] + second[i]);
        return sums;
    };

    const auto sum = place.writer(args.sum, args.rows), y = place.writer(args.y, args.rows);
    const float squares = place.sum([&](int pack, int column) {
        const Values sums = sums_at(pack, column);
        sums.store(sum.row + column);
        float total = 0.f;
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) total = fmaf(sums[i], sums[i], total);
        return total;
    });
    sum.finish();
    const float factor = ptx::reciprocal_root(squares * args.rows.share + args.eps);

    place.for_each_pack([&](int pack, int column) {
        const Values sums = sums_at(pack, column), weights = Values::load(args.weight.data + column);
        float results[C::kWidth];
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) results[i] = sums[i] * factor * weights[i];
        y.store(column, results);
    });
    y.finish();
}

}  // namespace cuspear::residual

// y = Activation((x - mean) / sqrt(variance + eps) * weight + bias), over the last axis.
//
// Options: those of row.cuh; the types Weight and Bias; Activation.
#pragma once
#include "common/activation.cuh"
#include "norm/row.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"

namespace cuspear::norm {

template <class C>
struct Affine {
    View<const typename C::Weight, 1> weight;  // Optional.
    View<const typename C::Bias, 1> bias;      // Optional.
    float eps;
};

// Writes the norm of `row`, which is anything with the `at` of a Row. The sums are taken relative to `pivot`,
// one of the row's values, so that an offset shared by the whole row costs no precision.
template <class C, class Source>
INLINE void standardize(const Place<C>& place, const Source& row, float pivot, const Affine<C>& affine,
                        typename C::T* y) {
    constexpr int kWidth = C::kWidth;
    const auto mean_of = [&](auto term) {
        const float total = place.sum([&](int pack, int column) {
            const auto values = row.at(pack, column);
            float sum = 0.f;
            UNROLLED_FOR (int i = 0; i < kWidth; i++) sum += term(values[i] - pivot);
            return sum;
        });
        return total / place.columns;
    };
    const float mean = mean_of([](float value) { return value; });
    const float variance = mean_of([&](float value) { return (value - mean) * (value - mean); });
    const float factor = ptx::reciprocal_root(variance + affine.eps);

    place.for_each_pack([&](int pack, int column) {
        const auto values = row.at(pack, column);
        float results[kWidth];
        UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] = (values[i] - pivot - mean) * factor;
        if (affine.weight) {
            const auto weights = Pack<typename C::Weight, kWidth>::load(affine.weight.data + column);
            UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] *= weights[i];
        }
        if (affine.bias) {
            const auto biases = Pack<typename C::Bias, kWidth>::load(affine.bias.data + column);
            UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] += biases[i];
        }
        UNROLLED_FOR (float& result : results) result = C::Activation::value(result);
        store_run<kWidth>(y + column, results);
    });
}

template <class C>
struct LayerArgs {
    View<const typename C::T, 4> x;
    View<typename C::T, 4> y;
    Affine<C> affine;
    Rows rows;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) layer(const __grid_constant__ LayerArgs<C> args) {
    const Place<C> place(args.rows);
    ptx::wait_for_previous_launch();
    const Row<C, typename C::T> x(place, place.row_of(args.x));
    const float pivot = place.columns ? convert<float>(*x.start) : 0.f;
    standardize(place, x, pivot, args.affine, place.row_of(args.y));
}

}  // namespace cuspear::norm

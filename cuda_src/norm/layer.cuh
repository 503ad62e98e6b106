// y = Activation((x - mean) / sqrt(variance + eps) * weight + bias), over the last axis.
//
// Options: those of row.cuh; the types Weight and Bias; kHasWeight and kHasBias; Activation.
#pragma once
#include "common/activation.cuh"
#include "norm/moments.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"

namespace cuspear::norm {

template <class C>
struct Affine {
    View<const typename C::Weight, 1> weight;  // If kHasWeight.
    View<const typename C::Bias, 1> bias;      // If kHasBias.
    float eps;
};

// Writes the norm of `row`, which is anything with the `at` of a Row. The sums are taken relative to `pivot`,
// one of the row's values, so that an offset shared by the whole row costs no precision. With kSliced they
// are read from `moments`.
template <class C, class Source>
INLINE void standardize(const Rows& rows, const Place<C>& place, const Source& row, float pivot,
                        const Affine<C>& affine, const View<typename C::T, 4>& y,
                        const float* moments = nullptr) {
    constexpr int kWidth = C::kWidth;
    const auto mean_of = [&](auto term) {
        const float total = place.sum([&](int pack, int column) {
            const auto values = row.at(pack, column);
            float sum = 0.f;
            UNROLLED_FOR (int i = 0; i < kWidth; i++) sum += term(values[i] - pivot);
            return sum;
        });
        return total * rows.share;
    };
    float mean, variance;
    if constexpr (C::kSliced) {
        const Moments row_moments = Moments::load(moments);
        mean = row_moments.mean, variance = row_moments.squares * rows.share;
    } else {
        mean = mean_of([](float value) { return value; });
        variance = mean_of([&](float value) { return (value - mean) * (value - mean); });
    }
    const float factor = ptx::reciprocal_root(variance + affine.eps);

    const auto writer = place.writer(y, rows);
    place.for_each_pack([&](int pack, int column) {
        const auto values = row.at(pack, column);
        float results[kWidth];
        UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] = (values[i] - pivot - mean) * factor;
        if constexpr (C::kHasWeight) {
            const auto weights = Pack<typename C::Weight, kWidth>::load(affine.weight.data + column);
            UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] *= weights[i];
        }
        if constexpr (C::kHasBias) {
            const auto biases = Pack<typename C::Bias, kWidth>::load(affine.bias.data + column);
            UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] += biases[i];
        }
        UNROLLED_FOR (float& result : results) result = C::Activation::value(result);
        writer.store(column, results);
    });
    writer.finish();
}

template <class C>
struct LayerArgs {
    View<const typename C::T, 4> x;
    View<typename C::T, 4> y;
    Affine<C> affine;
    View<const float, 2> moments;  // If kSliced.
    Rows rows;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) layer(const __grid_constant__ LayerArgs<C> args) {
    struct Inputs {
        Row<C, typename C::T> x;
        typename C::T pivot;
    };
    const auto load = [&](const Place<C>& place) {
        const auto* x = place.row_of(args.x);
        return Inputs{{place, x}, place.columns ? *x : typename C::T{}};
    };
    for_each_row<C>(args.rows, load, [&](const Place<C>& place, const Inputs& inputs) {
        standardize(args.rows, place, inputs.x, convert<float>(inputs.pivot), args.affine, args.y,
                    args.moments.at(place.index));
    });
}

}  // namespace cuspear::norm

// y = x / sqrt(mean(x^2) + eps) * weight * activation(gate), over the last axis.
//
// Options: those of row.cuh; the types Weight and Gate; kGated and its Activation.
#pragma once
#include "common/activation.cuh"
#include "norm/row.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"

namespace cuspear::norm {

template <class C>
struct RmsArgs {
    View<const typename C::T, 4> x;
    View<const typename C::Gate, 4> gate;      // If kGated.
    View<const typename C::Weight, 1> weight;  // Optional.
    View<typename C::T, 4> y;
    Rows rows;
    float eps;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) rms(const __grid_constant__ RmsArgs<C> args) {
    constexpr int kWidth = C::kWidth;
    const Place<C> place(args.rows);
    ptx::wait_for_previous_launch();
    const Row<C, typename C::T> x(place, place.row_of(args.x));
    const Row<C, typename C::Gate> gate(place, C::kGated ? place.row_of(args.gate) : nullptr);

    const float squares = place.sum([&](int pack, int column) {
        const auto values = x.at(pack, column);
        float sum = 0.f;
        UNROLLED_FOR (int i = 0; i < kWidth; i++) {
            const float value = values[i];
            sum = fmaf(value, value, sum);
        }
        return sum;
    });
    const float factor = ptx::reciprocal_root(squares / args.rows.columns + args.eps);

    auto* y = place.row_of(args.y);
    place.for_each_pack([&](int pack, int column) {
        const auto values = x.at(pack, column);
        float results[kWidth];
        UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] = values[i] * factor;
        if (args.weight) {
            const auto weights = Pack<typename C::Weight, kWidth>::load(args.weight.data + column);
            UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] *= weights[i];
        }
        if constexpr (C::kGated) {
            const auto gates = gate.at(pack, column);
            UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] *= C::Activation::value(gates[i]);
        }
        store_run<kWidth>(y + column, results);
    });
}

}  // namespace cuspear::norm

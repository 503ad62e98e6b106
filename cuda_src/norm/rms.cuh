// y = x / sqrt(mean(x^2) + eps) * weight * activation(gate), over the last axis.
//
// Options: those of row.cuh; the types Weight and Gate; kHasWeight; kGated and its Activation.
#pragma once
#include "common/activation.cuh"
#include "norm/moments.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"

namespace cuspear::norm {

template <class C>
struct RmsArgs {
    View<const typename C::T, 4> x;
    View<const typename C::Gate, 4> gate;      // If kGated.
    View<const typename C::Weight, 1> weight;  // If kHasWeight.
    View<typename C::T, 4> y;
    View<const float, 2> moments;  // If kSliced.
    Rows rows;
    float eps;
};

template <class C>
struct RmsInputs {
    Row<C, typename C::T> x;
    Row<C, typename C::Gate> gate;
};

template <class C>
INLINE void rms_row(const RmsArgs<C>& args, const Place<C>& place, const RmsInputs<C>& inputs) {
    constexpr int kWidth = C::kWidth;
    const auto& x = inputs.x;
    const auto& gate = inputs.gate;
    const auto squares_at = [&](int pack, int column) {
        const auto values = x.at(pack, column);
        float sum = 0.f;
        UNROLLED_FOR (int i = 0; i < kWidth; i++) {
            const float value = values[i];
            sum = fmaf(value, value, sum);
        }
        return sum;
    };
    const float squares =
        C::kSliced ? Moments::load(args.moments.at(place.index)).squares : place.sum(squares_at);
    const float factor = ptx::reciprocal_root(squares * args.rows.share + args.eps);

    const auto y = place.writer(args.y, args.rows);
    place.for_each_pack([&](int pack, int column) {
        const auto values = x.at(pack, column);
        float results[kWidth];
        UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] = values[i] * factor;
        if constexpr (C::kHasWeight) {
            const auto weights = Pack<typename C::Weight, kWidth>::load(args.weight.data + column);
            UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] *= weights[i];
        }
        if constexpr (C::kGated) {
            const auto gates = gate.at(pack, column);
            UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] *= C::Activation::value(gates[i]);
        }
        y.store(column, results);
    });
    y.finish();
}

// With many packs, ptxas would spill some of them for the sake of one more block on an SM.
template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kPacks > 16 ? 1 : 0)
    rms(const __grid_constant__ RmsArgs<C> args) {
    const auto load = [&](const Place<C>& place) {
        return RmsInputs<C>{{place, place.row_of(args.x)},
                            {place, C::kGated ? place.row_of(args.gate) : nullptr}};
    };
    for_each_row<C>(args.rows, load, [&](const auto&... row) { rms_row(args, row...); });
}

}  // namespace cuspear::norm

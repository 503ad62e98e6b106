// The sums over a row that the norms and their gradients need.
//
// A row that is cut into slices takes two launches before the norm's own: `measure_slices` sums each slice
// about its own mean, and `join_slices` moves those sums to the row's mean.
//
// Options: those of row.cuh; kCentered, without which the mean is taken as 0; the types Weight and Gate;
// kHasWeight; kGated and its Activation.
#pragma once
#include "common/activation.cuh"
#include "norm/row.cuh"
#include "ptx/grid.cuh"

namespace cuspear::norm {

// With u as in backward.cuh. The mean is relative to a pivot, one of the row's values, so that an offset
// shared by the whole row costs no precision.
struct alignas(16) Moments {
    float mean;
    float squares, products;  // The sums of (x - mean)^2 and of (x - mean) u.
    float total_u;

    static INLINE Moments load(const float* source) { return *reinterpret_cast<const Moments*>(source); }
    INLINE void store(float* target) const { *reinterpret_cast<Moments*>(target) = *this; }
};

// Of the columns at `place`, of which each is `share`. u_at(pack, column) gives a pack of u.
template <class C, class UAt>
INLINE Moments measure(const Place<C>& place, float share, const Row<C, typename C::T>& x, float pivot,
                       UAt u_at) {
    float mean = 0.f;
    if constexpr (C::kCentered) {
        const float total = place.sum([&](int pack, int column) {
            const auto xs = x.at(pack, column);
            float sum = 0.f;
            UNROLLED_FOR (int i = 0; i < C::kWidth; i++) sum += xs[i] - pivot;
            return sum;
        });
        mean = total * share;
    }
    float totals[2 + C::kCentered] = {};
    place.for_each_pack([&](int pack, int column) {
        const auto xs = x.at(pack, column);
        const auto us = u_at(pack, column);
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) {
            const float centered = xs[i] - pivot - mean;
            totals[0] = fmaf(centered, centered, totals[0]);
            totals[1] = fmaf(centered, us[i], totals[1]);
            if constexpr (C::kCentered) totals[2] += us[i];
        }
    });
    group_sums<C::kRowThreads>(totals);
    return {mean, totals[0], totals[1], C::kCentered ? totals[1 + C::kCentered] : 0.f};
}

template <class C>
INLINE auto weights_at(const View<const typename C::Weight, 1>& weight, int column) {
    Pack<typename C::Weight, C::kWidth> ones = {};
    UNROLLED_FOR (int i = 0; i < C::kWidth; i++) ones.set(i, 1.f);
    return C::kHasWeight ? ones.load(weight.data + column) : ones;
}

template <class C>
INLINE float through_gate(float dy, float gate) {
    return C::kGated ? dy * C::Activation::value(gate) : dy;
}

template <class C>
INLINE auto u_at(int pack, int column, const Row<C, typename C::T>& dy, const Row<C, typename C::Gate>& gate,
                 const View<const typename C::Weight, 1>& weight) {
    const auto dys = dy.at(pack, column);
    const auto gates = C::kGated ? gate.at(pack, column) : gate.held[0];
    const auto weights = weights_at<C>(weight, column);
    Pack<float, C::kWidth> us;
    UNROLLED_FOR (int i = 0; i < C::kWidth; i++) us.set(i, through_gate<C>(dys[i], gates[i]) * weights[i]);
    return us;
}

template <class C>
struct MeasureSlicesArgs {
    View<const typename C::T, 4> x;
    View<const typename C::T, 4> dy;           // If kHasDy. Otherwise u is 0.
    View<const typename C::Gate, 4> gate;      // If kGated.
    View<const typename C::Weight, 1> weight;  // If kHasWeight.
    View<float, 3> moments;                    // [row, slice, Moments]
    Rows rows;
};

// A further option: kHasDy.
template <class C>
__global__ void __launch_bounds__(C::kThreads)
    measure_slices(const __grid_constant__ MeasureSlicesArgs<C> args) {
    // The next pass starts with the first rows, so these come last and are still in L2 then.
    const Place<C> place(args.rows, args.rows.count - 1 - Place<C>::block(args.rows));
    ptx::wait_for_previous_launch();
    const Row<C, typename C::T> x(place, place.row_of(args.x));
    const Row<C, typename C::T> dy(place, C::kHasDy ? place.row_of(args.dy) : nullptr);
    const Row<C, typename C::Gate> gate(place, C::kGated ? place.row_of(args.gate) : nullptr);
    const float pivot = C::kCentered ? convert<float>(*x.start) : 0.f;
    const int length = min(place.columns - place.slice * Place<C>::kHeld, Place<C>::kHeld);
    const Moments moments = measure(place, 1.f / length, x, pivot, [&](int pack, int column) {
        return C::kHasDy ? u_at(pack, column, dy, gate, args.weight) : Pack<float, C::kWidth>{};
    });
    if (threadIdx.x == 0) moments.store(args.moments.at(place.index, place.slice));
}

struct JoinSlicesArgs {
    View<float, 2> of_rows;
    View<const float, 3> of_slices;
    int slices, slice_length, columns;
};

// A block takes a row. Options: kThreads.
template <class C>
__global__ void __launch_bounds__(C::kThreads) join_slices(const __grid_constant__ JoinSlicesArgs args) {
    const auto for_each_slice = [&](auto visit) {
#pragma unroll 4
        for (int slice = threadIdx.x; slice < args.slices; slice += C::kThreads) {
            visit(Moments::load(args.of_slices.at(blockIdx.x, slice)),
                  float(min(args.columns - slice * args.slice_length, args.slice_length)));
        }
    };
    ptx::wait_for_previous_launch();
    float total = 0.f;
    for_each_slice([&](const Moments& slice, float length) { total = fmaf(slice.mean, length, total); });
    const float mean = group_sum<C::kThreads>(total) / args.columns;
    float totals[3] = {};
    for_each_slice([&](const Moments& slice, float length) {
        const float offset = slice.mean - mean;
        totals[0] += fmaf(offset * offset, length, slice.squares);
        totals[1] += fmaf(offset, slice.total_u, slice.products);
        totals[2] += slice.total_u;
    });
    group_sums<C::kThreads>(totals);
    if (threadIdx.x == 0) Moments{mean, totals[0], totals[1], totals[2]}.store(args.of_rows.at(blockIdx.x));
}

}  // namespace cuspear::norm

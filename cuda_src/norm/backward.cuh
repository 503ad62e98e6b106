// The gradients of y = (h * weight + bias) * activation(gate), where h = (x - mean) * factor is the
// normalised row. Without kCentered the mean is taken as 0, and there is no bias. With u = dy *
// activation(gate) * weight,
//
//     dx = factor * (u - mean(u) - h * mean(u h)) + addend
//
// The statistics are worked out again, so the forward pass saves nothing. A group of kRowThreads threads
// takes every so many rows, and keeps its part of the weight's and the bias's gradients in registers.
//
// Options: those of row.cuh; the types Weight and Gate; kCentered; kGated and its Activation; kHasAddend;
// kPrefetch; kBlocksPerSm.
#pragma once
#include "common/activation.cuh"
#include "norm/row.cuh"
#include "ptx/address.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"

namespace cuspear::norm {

template <class C>
struct BackwardArgs {
    View<const typename C::T, 4> x, dy;
    View<const typename C::T, 4> addend;       // If kHasAddend.
    View<const typename C::Gate, 4> gate;      // If kGated.
    View<const typename C::Weight, 1> weight;  // Optional.
    View<typename C::T, 4> dx;
    View<typename C::Gate, 4> dgate;        // If kGated.
    View<float, 2> weight_sums, bias_sums;  // Optional. [group of threads, column]
    Rows rows;
    int turns;  // Rows for each group.
    float eps;
};

// A thread's columns of a sum over rows. Those of a long row that are not in registers are summed in memory.
template <class C>
struct ColumnSums {
    using Values = Pack<float, C::kWidth>;
    float* target;
    float held[C::kPacks][C::kWidth] = {};

    INLINE explicit ColumnSums(const View<float, 2>& sums)
        : target(sums ? sums.at((blockIdx.x * C::kThreads + threadIdx.x) / C::kRowThreads) : nullptr) {}

    INLINE void add(int pack, int column, bool is_first_row, const float (&terms)[C::kWidth]) {
        if (pack < C::kPacks) {
            UNROLLED_FOR (int i = 0; i < C::kWidth; i++) held[pack][i] += terms[i];
        } else if (target) {
            Values sums = is_first_row ? Values{} : Values::load(target + column);
            UNROLLED_FOR (int i = 0; i < C::kWidth; i++) sums.set(i, sums[i] + terms[i]);
            sums.store(target + column);
        }
    }

    INLINE void store(int columns) const {
        UNROLLED_FOR (int pack = 0; pack < C::kPacks; pack++) {
            Values sums;
            UNROLLED_FOR (int i = 0; i < C::kWidth; i++) sums.set(i, held[pack][i]);
            if (target && Place<C>::column(pack) < columns) sums.store(target + Place<C>::column(pack));
        }
    }
};

template <class C>
INLINE void backward_row(const BackwardArgs<C>& args, const Place<C>& place, bool is_first_row,
                         ColumnSums<C>& weight_sums, ColumnSums<C>& bias_sums) {
    using T = typename C::T;
    constexpr int kWidth = C::kWidth;
    const Row<C, T> x(place, place.row_of(args.x)), dy(place, place.row_of(args.dy));
    const Row<C, typename C::Gate> gate(place, C::kGated ? place.row_of(args.gate) : nullptr);
    const Row<C, T> addend(place, C::kHasAddend ? place.row_of(args.addend) : nullptr);
    const auto weights_at = [&](int column) {
        Pack<typename C::Weight, kWidth> weights = {};
        UNROLLED_FOR (int i = 0; i < kWidth; i++) weights.set(i, 1.f);
        return args.weight ? weights.load(args.weight.data + column) : weights;
    };
    const auto through_gate = [](float dy, float gate) {
        return C::kGated ? dy * C::Activation::value(gate) : dy;
    };
    const float share = 1.f / args.rows.columns;

    // As in layer.cuh, the mean is relative to one of the row's values, so a common offset costs no
    // precision.
    const float pivot = C::kCentered && place.columns ? convert<float>(*x.start) : 0.f;
    float mean = 0.f;
    if constexpr (C::kCentered) {
        const float total = place.sum([&](int pack, int column) {
            const auto xs = x.at(pack, column);
            float sum = 0.f;
            UNROLLED_FOR (int i = 0; i < kWidth; i++) sum += xs[i] - pivot;
            return sum;
        });
        mean = total / args.rows.columns;
    }
    float squares = 0.f, products = 0.f, total_u = 0.f;
    place.for_each_pack([&](int pack, int column) {
        const auto xs = x.at(pack, column), dys = dy.at(pack, column);
        const auto gates = C::kGated ? gate.at(pack, column) : gate.held[0];
        const auto weights = weights_at(column);
        UNROLLED_FOR (int i = 0; i < kWidth; i++) {
            const float centered = xs[i] - pivot - mean, u = through_gate(dys[i], gates[i]) * weights[i];
            squares = fmaf(centered, centered, squares);
            products = fmaf(centered, u, products);
            total_u += u;
        }
    });
    const float factor = ptx::reciprocal_root(group_sum<C::kRowThreads>(squares) * share + args.eps);
    const float mean_uh = group_sum<C::kRowThreads>(products) * share * factor;
    const float mean_u = C::kCentered ? group_sum<C::kRowThreads>(total_u) * share : 0.f;

    place.for_each_pack([&](int pack, int column) {
        const auto xs = x.at(pack, column), dys = dy.at(pack, column);
        const auto gates = C::kGated ? gate.at(pack, column) : gate.held[0];
        const auto weights = weights_at(column);
        float dx[kWidth], dgate[kWidth], dweight[kWidth], dbias[kWidth];
        UNROLLED_FOR (int i = 0; i < kWidth; i++) {
            const float h = (xs[i] - pivot - mean) * factor;
            dbias[i] = through_gate(dys[i], gates[i]);
            dweight[i] = dbias[i] * h;
            dx[i] = factor * (dbias[i] * weights[i] - mean_u - h * mean_uh);
            dgate[i] = dys[i] * h * weights[i] * C::Activation::slope(gates[i]);
        }
        if constexpr (C::kHasAddend) {
            const auto addends = addend.at(pack, column);
            UNROLLED_FOR (int i = 0; i < kWidth; i++) dx[i] += addends[i];
        }
        store_run<kWidth>(place.row_of(args.dx) + column, dx);
        if constexpr (C::kGated) {
            constexpr int kRun = kWidth * sizeof(typename C::Gate) > 16 ? kWidth / 2 : kWidth;
            UNROLLED_FOR (int i = 0; i < kWidth; i += kRun)
                store_run<kRun>(place.row_of(args.dgate) + column + i, dgate + i);
        }
        weight_sums.add(pack, column, is_first_row, dweight);
        if constexpr (C::kCentered) bias_sums.add(pack, column, is_first_row, dbias);
    });
}

// Memory stays busy with the next row while this one's sums go through their barriers.
template <class C>
INLINE void prefetch_row(const BackwardArgs<C>& args, const Place<C>& place) {
    constexpr int kLineValues = ptx::kCacheLineBytes / sizeof(typename C::T);
#pragma unroll 1
    for (int column = threadIdx.x % C::kRowThreads * kLineValues; column < place.columns;
         column += C::kRowThreads * kLineValues) {
        ptx::prefetch_to_l2(place.row_of(args.x) + column);
        ptx::prefetch_to_l2(place.row_of(args.dy) + column);
        if constexpr (C::kGated) ptx::prefetch_to_l2(place.row_of(args.gate) + column);
        if constexpr (C::kHasAddend) ptx::prefetch_to_l2(place.row_of(args.addend) + column);
    }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    backward(const __grid_constant__ BackwardArgs<C> args) {
    static_assert(!(C::kCentered && C::kGated));
    ColumnSums<C> weight_sums(args.weight_sums), bias_sums(args.bias_sums);
    ptx::wait_for_previous_launch();
#pragma unroll 1
    for (int turn = 0; turn < args.turns; turn++) {
        if (C::kPrefetch && turn + 1 < args.turns)
            prefetch_row(args, Place<C>(args.rows, (turn + 1) * gridDim.x + blockIdx.x));
        backward_row(args, Place<C>(args.rows, turn * gridDim.x + blockIdx.x), turn == 0, weight_sums,
                     bias_sums);
    }
    weight_sums.store(args.rows.columns);
    if constexpr (C::kCentered) bias_sums.store(args.rows.columns);
}

}  // namespace cuspear::norm

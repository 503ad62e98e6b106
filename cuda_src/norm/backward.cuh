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
// kLoadsAhead, to load the next row while this one's sums go through their barriers; kBlocksPerSm.
#pragma once
#include "common/activation.cuh"
#include "norm/row.cuh"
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
    View<float, 2> weight_sums, bias_sums;  // Optional. [thread block, column]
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

    INLINE explicit ColumnSums(const View<float, 2>& sums) : target(sums ? sums.at(blockIdx.x) : nullptr) {}

    INLINE void add(int pack, int column, bool is_first_row, const float (&terms)[C::kWidth]) {
        if (pack < C::kPacks) {
            UNROLLED_FOR (int i = 0; i < C::kWidth; i++) held[pack][i] += terms[i];
        } else if (target) {
            Values sums = is_first_row ? Values{} : Values::load(target + column);
            UNROLLED_FOR (int i = 0; i < C::kWidth; i++) sums.set(i, sums[i] + terms[i]);
            sums.store(target + column);
        }
    }

    // By the whole block, whose groups add up their sums first.
    INLINE void store(int columns) const {
        if (!target) return;
        UNROLLED_FOR (int pack = 0; pack < C::kPacks; pack++) {
            Values sums;
            UNROLLED_FOR (int i = 0; i < C::kWidth; i++) sums.set(i, held[pack][i]);
            if constexpr (C::kRowThreads < C::kThreads) add_other_groups(sums);
            const int column = Place<C>::column(pack);
            if (threadIdx.x < C::kRowThreads && column < columns) sums.store(target + column);
        }
    }

  private:
    static INLINE void add_other_groups(Values& sums) {
        constexpr int kWarps = C::kThreads / kWarpSize;
        __shared__ float parts[C::kWidth][kWarps][kWarpSize];
        __syncthreads();  // Those of the previous pack have been read.
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) {
            parts[i][threadIdx.x / kWarpSize][threadIdx.x % kWarpSize] =
                lane_sum<kWarpSize / C::kRowThreads, C::kRowThreads>(sums[i]);
        }
        __syncthreads();
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) {
            float total = 0.f;
            UNROLLED_FOR (const auto& part : parts[i]) total += part[threadIdx.x % kWarpSize];
            sums.set(i, total);
        }
    }
};

// A thread's part of the inputs in one turn.
template <class C>
struct Inputs {
    Place<C> place;
    Row<C, typename C::T> x, dy;
    Row<C, typename C::Gate> gate;
    Row<C, typename C::T> addend;
    typename C::T pivot;  // As in layer.cuh, the mean is relative to one of the row's values.

    INLINE Inputs(const BackwardArgs<C>& args, int turn)
        : place(args.rows, turn * gridDim.x + blockIdx.x),
          x(place, place.row_of(args.x)),
          dy(place, place.row_of(args.dy)),
          gate(place, C::kGated ? place.row_of(args.gate) : nullptr),
          addend(place, C::kHasAddend ? place.row_of(args.addend) : nullptr),
          pivot(C::kCentered && place.columns ? *x.start : typename C::T{}) {}
};

template <class C>
INLINE void backward_row(const BackwardArgs<C>& args, const Inputs<C>& inputs, bool is_first_row,
                         ColumnSums<C>& weight_sums, ColumnSums<C>& bias_sums) {
    constexpr int kWidth = C::kWidth;
    const auto& place = inputs.place;
    const auto &x = inputs.x, &dy = inputs.dy, &addend = inputs.addend;
    const auto& gate = inputs.gate;
    const auto weights_at = [&](int column) {
        Pack<typename C::Weight, kWidth> weights = {};
        UNROLLED_FOR (int i = 0; i < kWidth; i++) weights.set(i, 1.f);
        return args.weight ? weights.load(args.weight.data + column) : weights;
    };
    const auto through_gate = [](float dy, float gate) {
        return C::kGated ? dy * C::Activation::value(gate) : dy;
    };
    const float share = 1.f / args.rows.columns;

    const float pivot = C::kCentered ? convert<float>(inputs.pivot) : 0.f;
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
    float totals[2 + C::kCentered] = {squares, products};
    if constexpr (C::kCentered) totals[2] = total_u;
    group_sums<C::kRowThreads>(totals);
    const float factor = ptx::reciprocal_root(totals[0] * share + args.eps);
    const float mean_uh = totals[1] * share * factor;
    const float mean_u = C::kCentered ? totals[1 + C::kCentered] * share : 0.f;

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

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    backward(const __grid_constant__ BackwardArgs<C> args) {
    static_assert(!(C::kCentered && C::kGated));
    ColumnSums<C> weight_sums(args.weight_sums), bias_sums(args.bias_sums);
    ptx::wait_for_previous_launch();
    Inputs<C> next(args, C::kLoadsAhead ? 0 : args.turns);
#pragma unroll 1
    for (int turn = 0; turn < args.turns; turn++) {
        const Inputs<C> inputs = C::kLoadsAhead ? next : Inputs<C>(args, turn);
        if constexpr (C::kLoadsAhead) next = Inputs<C>(args, turn + 1);
        backward_row(args, inputs, turn == 0, weight_sums, bias_sums);
    }
    weight_sums.store(args.rows.columns);
    if constexpr (C::kCentered) bias_sums.store(args.rows.columns);
}

}  // namespace cuspear::norm

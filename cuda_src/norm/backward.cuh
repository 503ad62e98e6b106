// The gradients of y = (h * weight + bias) * activation(gate), where h = (x - mean) * factor is the
// normalised row. Without kCentered the mean is taken as 0, and there is no bias. With u = dy *
// activation(gate) * weight,
//
//     dx = factor * (u - mean(u) - h * mean(u h)) + addend
//
// The statistics are worked out again, so the forward pass saves nothing. A group of kRowThreads threads
// takes every so many rows, and keeps its part of the weight's and the bias's gradients in registers.
//
// Options: those of moments.cuh; kHasAddend; kLoadsAhead, to load the next row while this one's sums go
// through their barriers; kBlocksPerSm.
#pragma once
#include "common/activation.cuh"
#include "norm/moments.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"

namespace cuspear::norm {

template <class C>
struct BackwardArgs {
    View<const typename C::T, 4> x, dy;
    View<const typename C::T, 4> addend;       // If kHasAddend.
    View<const typename C::Gate, 4> gate;      // If kGated.
    View<const typename C::Weight, 1> weight;  // If kHasWeight.
    View<typename C::T, 4> dx;
    View<typename C::Gate, 4> dgate;        // If kGated.
    View<float, 2> weight_sums, bias_sums;  // Optional. [thread block, column]
    View<const float, 2> moments;           // If kSliced.
    Rows rows;
    int blocks;  // For each slice.
    int turns;   // Rows for each group.
    float eps;
};

// A thread's columns of a sum over rows.
template <class C>
struct ColumnSums {
    using Values = Pack<float, C::kWidth>;
    float* target;
    float held[C::kPacks][C::kWidth] = {};

    INLINE ColumnSums(const View<float, 2>& sums, int block) : target(sums ? sums.at(block) : nullptr) {}

    INLINE void add(int pack, const float (&terms)[C::kWidth]) {
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) held[pack][i] += terms[i];
    }

    // By the whole block, whose groups add up their sums first.
    INLINE void store(const Rows& rows) const {
        if (!target) return;
        const Place<C> place(rows);
        UNROLLED_FOR (int pack = 0; pack < C::kPacks; pack++) {
            Values sums;
            UNROLLED_FOR (int i = 0; i < C::kWidth; i++) sums.set(i, held[pack][i]);
            if constexpr (C::kRowThreads < C::kThreads) add_other_groups(sums);
            const int column = place.column(pack);
            if (threadIdx.x < C::kRowThreads && column < rows.columns) sums.store(target + column);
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
    typename C::T pivot;
    Moments moments;  // If kSliced.

    INLINE Inputs(const BackwardArgs<C>& args, int turn)
        : place(args.rows, turn * args.blocks + Place<C>::block(args.rows)),
          x(place, place.row_of(args.x)),
          dy(place, place.row_of(args.dy)),
          gate(place, C::kGated ? place.row_of(args.gate) : nullptr),
          addend(place, C::kHasAddend ? place.row_of(args.addend) : nullptr),
          pivot(C::kCentered && place.columns ? *x.start : typename C::T{}),
          moments(C::kSliced && place.columns ? Moments::load(args.moments.at(place.index)) : Moments{}) {}
};

template <class C>
INLINE void backward_row(const BackwardArgs<C>& args, const Inputs<C>& inputs, ColumnSums<C>& weight_sums,
                         ColumnSums<C>& bias_sums) {
    constexpr int kWidth = C::kWidth;
    const auto& place = inputs.place;
    const auto &x = inputs.x, &dy = inputs.dy, &addend = inputs.addend;
    const auto& gate = inputs.gate;
    const float pivot = C::kCentered ? convert<float>(inputs.pivot) : 0.f;
    Moments moments = inputs.moments;
    if constexpr (!C::kSliced) {
        moments = measure(place, args.rows.share, x, pivot,
                          [&](int pack, int column) { return u_at(pack, column, dy, gate, args.weight); });
    }
    const float share = args.rows.share;
    const float factor = ptx::reciprocal_root(moments.squares * share + args.eps);
    const float mean = C::kCentered ? moments.mean : 0.f,
                mean_u = C::kCentered ? moments.total_u * share : 0.f;
    const float mean_uh = moments.products * share * factor;

    const auto writer = place.writer(args.dx, args.rows);
    place.for_each_pack([&](int pack, int column) {
        const auto xs = x.at(pack, column), dys = dy.at(pack, column);
        const auto gates = C::kGated ? gate.at(pack, column) : gate.held[0];
        const auto weights = weights_at<C>(args.weight, column);
        float dx[kWidth], dgate[kWidth], dweight[kWidth], dbias[kWidth];
        UNROLLED_FOR (int i = 0; i < kWidth; i++) {
            const float h = (xs[i] - pivot - mean) * factor;
            dbias[i] = through_gate<C>(dys[i], gates[i]);
            dweight[i] = dbias[i] * h;
            dx[i] = factor * (dbias[i] * weights[i] - mean_u - h * mean_uh);
            dgate[i] = dys[i] * h * weights[i] * C::Activation::slope(gates[i]);
        }
        if constexpr (C::kHasAddend) {
            const auto addends = addend.at(pack, column);
            UNROLLED_FOR (int i = 0; i < kWidth; i++) dx[i] += addends[i];
        }
        writer.store(column, dx);
        if constexpr (C::kGated) {
            constexpr int kRun = kWidth * sizeof(typename C::Gate) > 16 ? kWidth / 2 : kWidth;
            UNROLLED_FOR (int i = 0; i < kWidth; i += kRun)
                store_run<kRun>(place.row_of(args.dgate) + column + i, dgate + i);
        }
        weight_sums.add(pack, dweight);
        if constexpr (C::kCentered) bias_sums.add(pack, dbias);
    });
    writer.finish();
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    backward(const __grid_constant__ BackwardArgs<C> args) {
    static_assert(!(C::kCentered && C::kGated));
    const int block = Place<C>::block(args.rows);
    ColumnSums<C> weight_sums(args.weight_sums, block), bias_sums(args.bias_sums, block);
    ptx::wait_for_previous_launch();
    Inputs<C> next(args, C::kLoadsAhead ? 0 : args.turns);
#pragma unroll 1
    for (int turn = 0; turn < args.turns; turn++) {
        const Inputs<C> inputs = C::kLoadsAhead ? next : Inputs<C>(args, turn);
        if constexpr (C::kLoadsAhead) next = Inputs<C>(args, turn + 1);
        backward_row(args, inputs, weight_sums, bias_sums);
    }
    weight_sums.store(args.rows);
    if constexpr (C::kCentered) bias_sums.store(args.rows);
}

}  // namespace cuspear::norm

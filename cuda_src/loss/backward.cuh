// dlogits = (softmax(logits) - one_hot(target)) * dloss / count, in one pass.
//
// Options: those of row.cuh and of common/row_writer.cuh. dlogits is row-major, and each of its rows must lie
// as far from a pack's boundary as that of the logits.
#pragma once
#include "common/row_writer.cuh"
#include "loss/row.cuh"
#include "ptx/grid.cuh"

namespace cuspear::loss {

template <class C>
struct BackwardArgs {
    Problem<C> problem;
    View<typename C::T, 3> dlogits;
    View<const float, 2> softmax;  // [row, (peak, sum)]
    View<const float, 1> count;
    View<const float, 1> dloss;  // Optional; it multiplies `scale`.
    float scale;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) backward(const __grid_constant__ BackwardArgs<C> args) {
    constexpr int kWidth = C::kWidth;
    ptx::wait_for_previous_launch();
    const Row<C> row(args.problem);
    const auto softmax = Pack<float, 2>::load(args.softmax.at(row.exists ? row.index : 0));
    const float peak = softmax[0], sum = softmax[1];
    const float share = args.scale * (args.dloss ? *args.dloss.data : 1.f) / *args.count.data;
    const float weight = row.is_ignored ? 0.f : row.target < 0 ? quiet_nan() : share, factor = weight / sum;
    const auto gradient = [&](float logit, bool is_target) {
        if (C::kShort && row.is_ignored) return 0.f;
        return fmaf(exp_below(peak, logit), factor, is_target ? -weight : 0.f);
    };

    const RowWriter<C> dlogits(args.dlogits.data, row.index, args.problem.rows, args.problem.classes);
    row.for_each_edge([&](int column) {
        const float logit = row.is_ignored ? peak : convert<float>(row.logits[column]);
        dlogits.row[column] = convert<typename C::T>(gradient(logit, column == row.target));
    });
    row.for_each_batch([&](const auto& packs, int column) {
        UNROLLED_FOR (int pack = 0; pack < C::kPacks; pack++) {
            const int first = column + pack * Row<C>::kStride;
            float results[kWidth];
            UNROLLED_FOR (int i = 0; i < kWidth; i++)
                results[i] = gradient(packs[pack][i], row.target - first == i);
            if (row.has(pack, column, row.end)) dlogits.store(first, results);
        }
    });
    dlogits.finish();
}

}  // namespace cuspear::loss

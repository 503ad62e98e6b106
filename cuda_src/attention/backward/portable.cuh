// The gradients of one side, for sm_80 and newer, and for float on every card. A block for each job.
// Each sum stays in one thread, so the bits repeat; the price is that each side recomputes the weights.
//
// Options: those of sweep.cuh; kSharedBytes; kFindsScored (dq or dk) and kFindsValued (dv).
#pragma once
#include "attention/backward/sweep.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention::backward {

template <class C>
struct PortableArgs {
    SweepArgs<C> sweep;
    View<typename C::T, 4> d_scored, d_valued;
    float scale;
};

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize)
    portable(const __grid_constant__ PortableArgs<C> args) {
    using Block = Sweep<C, 2>;
    constexpr int kStrips = Block::kStrips;
    ptx::wait_for_previous_launch();
    const Job job = args.sweep.job();
    if (!job.exists()) return;
    const Block block = {args.sweep, dynamic_shared<typename Block::Shared, C::kSharedBytes>(), job};

    Statistics of_rows[kStrips][2];
    UNROLLED_FOR (int i = 0; i < 2 * kStrips && !C::kIsKeySide; i++) {
        const float* at = args.sweep.statistics.at(job.batch, job.head, job.offset + block.row(i / 2, i % 2));
        of_rows[i / 2][i % 2] = *reinterpret_cast<const Statistics*>(at);
    }

    typename Block::Sums d_scored, d_valued;
    block.for_each_step([&](const typename Block::Step& step) {
        const auto for_each_pair = [&](auto visit) {
            const Statistics* of_columns = block.shared.statistics[step.stage] + ptx::lane() % 4 * 2;
            UNROLLED_FOR (int i = 0; i < C::kColumns / 2; i++) {
                UNROLLED_FOR (int strip = 0; strip < kStrips; strip++)
                    visit(strip, i,
                          C::kIsKeySide ? of_columns[Side::column_of(i)] : of_rows[strip][i / 2 % 2]);
            }
        };
        typename Block::Scores p = {}, ds = {};
        block.find_scores(p, step);
        for_each_pair([&](int strip, int i, const Statistics& query) {
            p[strip][i] = query.weight(p[strip][i], args.sweep.rate);
        });
        if constexpr (C::kFindsValued) block.add_weighted(d_valued, p, 1, step);
        if constexpr (C::kFindsScored) {
            block.add_dots(ds, 1, step);
            for_each_pair([&](int strip, int i, const Statistics& query) {
                ds[strip][i] = p[strip][i] * (ds[strip][i] - query.delta);
            });
            block.add_weighted(d_scored, ds, 0, step);
        }
    });

    UNROLLED_FOR (int strip = 0; strip < kStrips; strip++) {
        const int first_row = block.first_row(strip), dim = args.sweep.dim;
        if (C::kFindsScored) store_strip(args.d_scored, job, first_row, dim, d_scored[strip].o, args.scale);
        if (C::kFindsValued) store_strip(args.d_valued, job, first_row, dim, d_valued[strip].o, 1.f);
    }
}

}  // namespace cuspear::attention::backward

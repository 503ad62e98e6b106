// The gradients of one side, where there is no hopper.cuh for them: dq, or for narrow heads dk and dv. A
// block for each job.
//
// Each sum of the side's own gradients stays in one thread, so their bits repeat; the price is that each side
// recomputes the weights. With kAddsQueries the key side finds dq as well, in no set order.
//
// Options: those of sweep.cuh; kSharedBytes; kAddsQueries; kHoldsRows, to keep the valued rows in registers.
#pragma once
#include "attention/backward/query_adder.cuh"
#include "attention/backward/sweep.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention::backward {

template <class C>
struct OneSideArgs {
    SweepArgs<C> sweep;
    Gradient<typename C::T> d_scored, d_valued, dq;
};

template <class C>
struct OneSide {
    using Block = Sweep<C, C::kHoldsRows ? 1 : 2, 2>;
    using Scores = typename Block::Scores;
    static constexpr int kStrips = Block::kStrips;
    struct AddingShared : Block::Shared {
        QueryAdder<C, Block> adder;
    };
    using Shared = Either<C::kAddsQueries, AddingShared, typename Block::Shared>;

    const OneSideArgs<C>& args;
    Shared& shared;
    const Job& job;
    const Block block = {args.sweep, shared, job};
    Statistics of_rows[kStrips][2];  // On the query side.
    TensorCoreProducts<SweepProducts<C, true>, kStrips> valued_rows;
    typename Block::Sums d_scored, d_valued;

    INLINE void run() {
        UNROLLED_FOR (int i = 0; i < 2 * kStrips && !C::kIsKeySide; i++) {
            const float* at =
                args.sweep.statistics.at(job.batch, job.head, job.offset + block.row(i / 2, i % 2));
            of_rows[i / 2][i % 2] = *reinterpret_cast<const Statistics*>(at);
        }
        if constexpr (C::kHoldsRows) block.hold_rows(valued_rows, 1);

        block.template for_each_step<!C::kHoldsRows>([&](int number, int stage) {
            take_step(number, stage);
            if constexpr (C::kAddsQueries) shared.adder.add_earlier(block, args.dq, number, stage);
        });
        if constexpr (C::kAddsQueries) shared.adder.add_last(block, args.dq);

        UNROLLED_FOR (int strip = 0; strip < kStrips; strip++) {
            args.d_scored.store_rows(job, block.first_row(strip), d_scored[strip].o);
            if (C::kIsKeySide) args.d_valued.store_rows(job, block.first_row(strip), d_valued[strip].o);
        }
    }

  private:
    // dp is found beside the exponentials, which do not depend on it: wgmma starts it before them, and the
    // compiler weaves them into mma.sync.
    INLINE void take_step(int number, int stage) {
        Scores p = {}, ds = {};
        block.add_dots(p, 0, stage);
        if constexpr (C::kUsesWgmma) {
            block.add_dots(ds, 1, stage);
            Block::Products::template wait<1>(p);
        }
        block.score(p, number);
        if (has_peaks(stage)) {  // The peak is a rounded score, so this must not fuse with the scale.
            for_each_pair(stage, [&](int strip, int i, const Statistics& query) {
                p[strip][i] = __fsub_rn(p[strip][i], query.peak);
            });
        }
        for_each_pair(stage, [&](int strip, int i, const Statistics& query) {
            p[strip][i] = ptx::exp2(fmaf(p[strip][i], args.sweep.rate, query.offset));
        });
        if constexpr (C::kUsesWgmma) {
            Block::Products::template wait<0>(ds);
        } else if constexpr (C::kHoldsRows) {
            valued_rows.scores(ds, shared.rows[0], block.row_in_tile, shared.columns[stage][1]);
        } else {
            block.add_dots(ds, 1, stage);
        }
        for_each_pair(stage, [&](int strip, int i, const Statistics& query) {
            ds[strip][i] = p[strip][i] * (ds[strip][i] - query.delta);
        });
        if constexpr (C::kAddsQueries) shared.adder.share(block, ds, stage);
        if constexpr (C::kIsKeySide) block.add_weighted(d_valued, p, 1, stage);
        block.add_weighted(d_scored, ds, 0, stage);
    }

    // Whether any of the warp's queries has one.
    INLINE bool has_peaks(int stage) const {
        if constexpr (C::kIsKeySide) return block.columns_have_peaks(stage);
        bool has = false;
        UNROLLED_FOR (int i = 0; i < 2 * kStrips; i++) has |= of_rows[i / 2][i % 2].peak != 0.f;
        return __any_sync(kWholeWarp, has);
    }

    // Calls visit(strip, i, statistics) for each accumulator, with those of its query.
    template <class Visit>
    INLINE void for_each_pair(int stage, Visit visit) const {
        const Statistics* of_columns = shared.statistics[stage] + ptx::lane() % 4 * 2;
        UNROLLED_FOR (int i = 0; i < C::kColumns / 2; i++) {
            UNROLLED_FOR (int strip = 0; strip < kStrips; strip++)
                visit(strip, i, C::kIsKeySide ? of_columns[Side::column_of(i)] : of_rows[strip][i / 2 % 2]);
        }
    }
};

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, 1)
    one_side(const __grid_constant__ OneSideArgs<C> args) {
    ptx::wait_for_previous_launch();
    const Job job = args.sweep.job();
    if (job.exists())
        OneSide<C>{args, dynamic_shared<typename OneSide<C>::Shared, C::kSharedBytes>(), job}.run();
}

}  // namespace cuspear::attention::backward

// The key side for wide heads, where one warp has no room for both dk and dv of many keys. A block for each
// job.
//
// Two warps share each key. The first multiplies by k, and finds p and dv. The second multiplies by v, is
// handed p, and finds ds and dk. With one gradient each they have room for twice the keys, so each read of
// shared memory serves twice the products. With kHoldsRows, their rows of k or v stay in registers.
//
// Options: those of sweep.cuh; kSharedBytes; kAddsQueries; kHoldsRows.
#pragma once
#include "attention/backward/query_adder.cuh"
#include "attention/backward/sweep.cuh"
#include "ptx/barrier.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention::backward {

template <class C>
struct PairedArgs {
    SweepArgs<C> sweep;
    Gradient<typename C::T> d_scored, d_valued, dq;  // The first two are dk and dv.
};

template <class C>
struct Paired {
    using Block = Sweep<C, C::kHoldsRows ? 1 : 2, 2>;
    using Scores = typename Block::Scores;
    static constexpr int kStrips = Block::kStrips, kPairs = Block::kRowWarps, kEach = C::kColumns / 2;
    struct PlainShared : Block::Shared {
        alignas(16) float p[kPairs][kStrips][kEach * kWarpSize];
        ptx::Barrier has_p[kPairs];  // Each thread of the pair's first warp arrives.
    };
    struct AddingShared : PlainShared {
        QueryAdder<C, Block> adder;
    };
    using Shared = Either<C::kAddsQueries, AddingShared, PlainShared>;

    const PairedArgs<C>& args;
    Shared& shared;
    const Job& job;
    const Block block = {args.sweep, shared, job};
    const int operand = ptx::warp() / kPairs,
              pair = ptx::warp() % kPairs;  // Its operand of the dot products.
    TensorCoreProducts<SweepProducts<C, true>, kStrips> held_rows;
    typename Block::Sums sums;

    INLINE void run() {
        if (threadIdx.x < kPairs) shared.has_p[threadIdx.x].init(kWarpSize);
        if constexpr (C::kHoldsRows) block.hold_rows(held_rows, operand);
        block.template for_each_step<!C::kHoldsRows>([&](int number, int stage) {
            if (operand == 1) add_dq(number, stage);  // It would otherwise wait for p.
            take_step(number, stage);
            if (operand == 0) add_dq(number, stage);
        });
        if constexpr (C::kAddsQueries) shared.adder.add_last(block, args.dq);
        UNROLLED_FOR (int strip = 0; strip < kStrips; strip++)
            (operand ? args.d_scored : args.d_valued).store_rows(job, block.first_row(strip), sums[strip].o);
    }

  private:
    INLINE void add_dq(int number, int stage) {
        if constexpr (C::kAddsQueries) shared.adder.add_earlier(block, args.dq, number, stage);
    }

    INLINE void take_step(int number, int stage) {
        Scores s = {};
        if constexpr (C::kHoldsRows) {
            held_rows.scores(s, shared.rows[0], block.row_in_tile, shared.columns[stage][operand]);
        } else {
            block.add_dots(s, operand, stage);
        }
        if constexpr (C::kUsesWgmma) Block::Products::template wait<0>(s);
        if (operand == 0) {
            find_p(s, number, stage);
        } else {
            find_ds(s, stage);
        }
        block.add_weighted(sums, s, operand ^ 1, stage);
    }

    INLINE void find_p(Scores& s, int number, int stage) {
        block.score(s, number);
        if (block.columns_have_peaks(stage))
            for_each_query(s, stage, [](float& x, const Statistics& query) { x = __fsub_rn(x, query.peak); });
        for_each_query(s, stage, [&](float& x, const Statistics& query) {
            x = ptx::exp2(fmaf(x, args.sweep.rate, query.offset));
        });
        for_each_four(s, [](float* own, float* handed) { store_run<4>(handed, own); });
        shared.has_p[pair].arrive();
    }

    INLINE void find_ds(Scores& dp, int stage) {
        for_each_query(dp, stage, [](float& x, const Statistics& query) { x -= query.delta; });
        shared.has_p[pair].wait(stage);
        for_each_four(dp, [](float* own, float* handed) {
            float p[4];
            load_run<4>(p, handed);
            UNROLLED_FOR (int i = 0; i < 4; i++) own[i] *= p[i];
        });
        if constexpr (C::kAddsQueries) shared.adder.share(block, dp, stage);
    }

    // Calls visit(accumulator, statistics) for each, with those of its query.
    template <class Visit>
    INLINE void for_each_query(Scores& s, int stage, Visit visit) const {
        const Statistics* queries = shared.statistics[stage] + ptx::lane() % 4 * 2;
        UNROLLED_FOR (int i = 0; i < kEach; i++) {
            UNROLLED_FOR (auto& strip : s) visit(strip[i], queries[Side::column_of(i)]);
        }
    }

    // Calls visit(accumulators, their place in shared.p) for four at a time.
    template <class Visit>
    INLINE void for_each_four(Scores& s, Visit visit) const {
        UNROLLED_FOR (int strip = 0; strip < kStrips; strip++) {
            UNROLLED_FOR (int i = 0; i < kEach; i += 4)
                visit(s[strip] + i, shared.p[pair][strip] + i * kWarpSize + 4 * ptx::lane());
        }
    }
};

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, 1)
    paired(const __grid_constant__ PairedArgs<C> args) {
    ptx::wait_for_previous_launch();
    const Job job = args.sweep.job();
    if (job.exists())
        Paired<C>{args, dynamic_shared<typename Paired<C>::Shared, C::kSharedBytes>(), job}.run();
}

}  // namespace cuspear::attention::backward

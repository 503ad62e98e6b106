// A warpgroup that multiplies. It owns 64 keys and works on transposes, so that p' and ds' are operands in
// registers for dv and dk.
//
// ds' also goes to shared memory. A step later, when both halves are there, each consumer multiplies 64 x 64
// of ds k for dq. The delay lets the consumers run out of step, so that the tensor cores serve one while the
// other finds its weights.
#pragma once
#include "attention/backward/hopper/block.cuh"
#include "attention/backward/scores.cuh"
#include "attention/backward/warpgroup_products.cuh"

namespace cuspear::attention::backward {

template <class C>
struct Consumer {
    using T = typename C::T;
    using Block = HopperBlock<C>;
    static constexpr int kQueries = Block::kQueries;
    static constexpr bool kIsPlain = kSame<typename C::Score, PositivelyScaled>;
    using Dots = float[kQueries / 2];
    using Weights = u32[kQueries / 4];
    using Sums = float[C::kDim / 2];
    using QueryPart = float[Block::kDqChannels / 2];

    const HopperArgs<C>& args;
    Block& block;
    const int warp, me = warp / 4;  // Both count from the first consumer.
    typename Block::KeyRing::Cursor key_at;
    typename Block::QueryRing::Cursor query_at;
    typename Block::PairRing::Cursor pair_at;  // In the rings of statistics and of ds.

    INLINE void run() {
        block.for_each_ticket(args.jobs, [&](const Ticket& job) { take_job(job); });
    }

  private:
    INLINE void take_job(const Ticket& job) {
        const int splits = args.side.splits.value;
        int number = __shfl_sync(kWholeWarp, job.top_step, 0);
        const int bottom = __shfl_sync(kWholeWarp, job.bottom_step, 0);
        Sums dk = {}, dv = {};
        if (number >= bottom) {
            const Keys shown = args.side.visible_to_strip(job, first_key(job));
            block.key_ring.wait_until_full(key_at);
            take_step<true>(dk, dv, job, shown, 0);
#pragma unroll 1
            for (; number - splits >= bottom; number -= splits) take_step<false>(dk, dv, job, shown, number);
            QueryPart dq;
            wait_for_earlier_ds();
            ptx::wgmma_fence();
            start_dq(dq);
            ptx::wgmma_wait<0>();
            block.key_ring.release(key_at.stage);
            key_at.next();
            hand_over(dq, job, number);
        }
        args.dk.store_rows(job, first_key(job), dk);
        args.dv.store_rows(job, first_key(job), dv);
    }

    INLINE int first_key(const Job& job) const { return job.first_row + warp * kStripRows; }

    // One tile of queries. Unless it is the job's first, dq of step `earlier` is found too.
    template <bool kIsFirst>
    INLINE void take_step(Sums& dk, Sums& dv, const Ticket& job, Keys shown, int earlier) {
        const auto &q = block.q[query_at.stage], &dout = block.dout[query_at.stage];
        const auto& statistics = block.statistics[pair_at.stage];
        Dots s, dp;
        Weights p, ds;
        QueryPart dq;

        const auto start_dp = [&] {
            start_dots<T, C::kDim>(dp, block.v, 64 * me, dout);
            ptx::wgmma_commit();
        };
        block.query_ring.wait_until_full(query_at);
        ptx::wgmma_fence();
        start_dots<T, C::kDim>(s, block.k, 64 * me, q);
        ptx::wgmma_commit();
        if constexpr (kIsPlain) start_dp();
        block.statistics_ring.wait_until_full(pair_at);
        const Statistics* peaks = statistics.peaks;
        const Step step = statistics.step;
        ptx::wgmma_wait<kIsPlain>();
        ptx::pin(s);
        if constexpr (!kIsPlain) {  // The entries of a mask need dp's registers first.
            make_scores<true>(s, args.score, job, first_key(job), step);
            ptx::pin(s);
            ptx::wgmma_fence();
            start_dp();
        }
        weigh(s, job, step, shown, peaks);
        ptx::wgmma_wait<0>();
        ptx::pin(dp);
        for_each_pair(statistics.delta, [&](int i, float delta) { dp[i] = s[i] * (dp[i] - delta); });
        UNROLLED_FOR (int i = 0; i < kQueries / 4; i++) {
            p[i] = ptx::pack_pair<T>(s[2 * i], s[2 * i + 1]);
            ds[i] = ptx::pack_pair<T>(dp[2 * i], dp[2 * i + 1]);
        }
        ptx::pin(p);
        ptx::pin(ds);
        block.statistics_ring.release(pair_at.stage);

        if constexpr (!kIsFirst) wait_for_earlier_ds();
        ptx::pin(dk);
        ptx::pin(dv);
        ptx::wgmma_fence();
        if constexpr (!kIsFirst) start_dq(dq);
        start_weighted<T>(dv, p, dout);
        start_weighted<T>(dk, ds, q);
        ptx::wgmma_commit();
        share_ds(ds);
        if constexpr (!kIsFirst) {
            ptx::wgmma_wait<1>();
            hand_over(dq, job, earlier);
        }
        ptx::wgmma_wait<0>();
        ptx::pin(dk);
        ptx::pin(dv);
        block.query_ring.release(query_at.stage);
        query_at.next();
        pair_at.next();
    }

    // Calls visit(i, value) for each accumulator i, with its query's entry of `values`.
    template <class Visit>
    static INLINE void for_each_pair(const float (&values)[kQueries], Visit visit) {
        UNROLLED_FOR (int slice = 0; slice < kQueries / 16; slice++) {
            float four[4];
            load_run<4>(four, values + 16 * slice + ptx::lane() % 4 * 4);
            UNROLLED_FOR (int i = 0; i < 8; i++) visit(8 * slice + i, four[i / 4 * 2 + i % 2]);
        }
    }

    // Turns dot products into weights.
    INLINE void weigh(Dots& s, const Job& job, Step step, Keys shown, const Statistics* peaks) const {
        if (peaks) {
            UNROLLED_FOR (int i = 0; i < kQueries / 2; i++) {
                const int query = ptx::lane() % 4 * 2 + Side::column_of(i);
                if (query < job.columns - step.first_column) s[i] -= peaks[query].peak;
            }
        }
        for_each_pair(block.statistics[pair_at.stage].offset,
                      [&](int i, float offset) { s[i] = ptx::exp2(fmaf(s[i], args.rate, offset)); });
        ptx::pin(s);
        if (step.first_column < shown.begin || step.first_column + kQueries > shown.end)
            args.side.hide(s, job, first_key(job), step.first_column, 0.f);
    }

    INLINE void share_ds(const Weights& ds) const {
        const int lane = ptx::fresh_lane();
        block.ds_ring.wait_until_empty(pair_at);
        UNROLLED_FOR (int slice = 0; slice < kQueries / 16; slice++) {
            const u32* words = ds + 4 * slice;
            const int row = warp * kStripRows + lane % 16, column = 16 * slice + lane / 16 * 8;
            ptx::store_matrices(block.ds[pair_at.stage].address(row, column),
                                {words[0], words[1], words[2], words[3]});
        }
        ptx::fence_shared_for_async();
        block.ds_ring.publish(pair_at);
    }

    // The rest is for the step before the one at `pair_at`.
    INLINE void wait_for_earlier_ds() const {
        block.ds_ring.wait_until_full({pair_at.stage ^ 1, pair_at.parity ^ pair_at.stage ^ 1});
    }

    INLINE void start_dq(QueryPart& dq) const {
        const auto a = slices<true>(block.ds[pair_at.stage ^ 1], Block::first_dq_query(me));
        const auto b = slices<true>(block.k, Block::first_dq_channel(me));
        UNROLLED_FOR (int slice = 0; slice < Block::kKeys / 16; slice++)
            ptx::Wgmma<Block::kDqChannels>::template from_shared<T, true, true>(dq, a(slice), b(slice),
                                                                                slice > 0);
        ptx::wgmma_commit();
    }

    // Leaves this warp's part for the adder; or, if no later keys have one, adds what the adder has fetched.
    INLINE void hand_over(QueryPart& dq, const Ticket& job, int number) const {
        constexpr int kCount = Block::kDqChannels / 2;
        float* const strip = block.dq[warp];
        const bool finishes = number < job.finishes_below;
        ptx::pin(dq);
        block.ds_ring.release(pair_at.stage ^ 1);
        block.dq_lent[me].wait(pair_at.stage ^ 1);
        if (!finishes) {
            for_each_run<kCount>([&](int i, int place) { store_run<kSumRun>(strip + place, dq + i); });
            ptx::fence_shared_for_async();
        } else {
            const bool inherits = number < job.inherits_below;
            const Step step = args.side.template step<kQueries>(job, number);
            const int first_query = step.first_column + Block::first_dq_query(me) + warp % 4 * kStripRows;
            if (inherits) add_sums(dq, strip);
            args.dq.store_result(job, step.head, first_query, job.columns, Block::first_dq_channel(me), dq);
        }
        block.dq_returned[me].arrive();
    }
};

}  // namespace cuspear::attention::backward

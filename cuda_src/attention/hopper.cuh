// out = softmax(score(q k')) v with wgmma and TMA. One persistent block on each SM.
//
// In warpgroup 0 one warp finds the jobs, one loads q and k, and one loads v. Each other warpgroup, a
// consumer, owns 64 rows. It starts tile j's q k' and tile j - 1's p v together and begins tile j's softmax
// while the second runs. The consumers also take turns to start their products, so that the tensor cores
// serve one while the others do softmax.
//
// Options: those of problem.cuh; kStages, kQueryStages, kSharedBytes.
#pragma once
#include "attention/strip.cuh"
#include "common/ring.cuh"
#include "common/shared_tile.cuh"
#include "ptx/grid.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace cuspear::attention {

template <class C>
struct HopperArgs {
    TensorMap q;     // [batch, token, head, channel], so that a box can hold several heads of each token.
    TensorMap k, v;  // [batch, head, token, channel]
    Problem<C> problem;
    // A block takes one of each gridDim.x shares of the work, at a place that moves on, so that no block gets
    // all the part-filled tiles. A share is one tile or, if `mirrored`, tile i from the end and tile i from
    // the start, which under a causal mask always come to the same number of keys.
    Divisor shares_per_head;
    int shares, tiles, mirrored;
};

template <class C>
struct Hopper {
    using T = typename C::T;
    static constexpr int kConsumers = C::kRows / 64, kThreads = (1 + kConsumers) * ptx::kWarpgroupSize;
    static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32,
                         kConsumerRegisters = kConsumers == 2 ? 232 : 160;
    static constexpr int kStep = Problem<C>::kStep;
    static constexpr int kTurnBarrier = 1;  // And those after it: a consumer may start its products.
    static_assert(kProducerRegisters + kConsumers * kConsumerRegisters <=
                  65536 / kThreads / 8 * 8 * (1 + kConsumers));
    static_assert(kConsumers == 2 || kConsumers == 3);

    template <int kCount>
    using Tile = SharedTile<T, kCount, ceil_div(C::kDim, 64) * 64>;
    using QueryRing = Ring<C::kQueryStages>;
    using KeyRing = Ring<C::kStages>;
    static constexpr int kJobStages = 4;
    using JobRing = ThreadRing<kJobStages>;
    struct Shared {
        Tile<C::kRows> q[C::kQueryStages];
        Tile<C::kKeys> k[C::kStages], v[C::kStages];
        Job jobs[kJobStages];
        JobRing job_ring;  // The two loaders read it too.
        QueryRing q_ring;
        KeyRing k_ring, v_ring;
        ptx::Barrier ragged_v;  // The v loader arrives, and a tile lands that it must clean.
    };

    const HopperArgs<C>& args;
    Shared& shared;

    // By one warp, which so takes the search for sequences off the others' paths. A job of no rows is the
    // last.
    INLINE void find_jobs() const {
        typename JobRing::Cursor at;
        const auto hand_out = [&](const Job& job) {
            shared.job_ring.wait_until_empty(at);
            if (ptx::lane() == 0) shared.jobs[at.stage] = job;
            shared.job_ring.publish(at);
            at.next();
        };
        for (int wave = 0, place = blockIdx.x; wave + place < args.shares;
             wave += gridDim.x, place = place + 1 == gridDim.x ? 0 : place + 1) {
            int rest = wave + place;
            const int from_start = args.shares_per_head.split_off(rest),
                      from_end = args.tiles - 1 - from_start;
#pragma unroll 1
            for (int second = 0; second <= (args.mirrored && from_start < from_end); second++) {
                const Job job = args.problem.template job<true>(second ? from_start : from_end, rest);
                if (job.rows > 0) hand_out(job);
            }
        }
        hand_out({});
    }

    template <class Visit>
    INLINE void for_each_job(Visit visit) const {
        for (typename JobRing::Cursor at;; at.next()) {
            shared.job_ring.wait_until_full(at);
            const Job& job = shared.jobs[at.stage];  // A copy would hold registers until the job's end.
            if (job.rows == 0) return;
            visit(job);
            shared.job_ring.release(at.stage);
        }
    }

    template <class AnyTile>
    static INLINE void load(AnyTile& tile, const TensorMap& map, ptx::Corner corner, ptx::Barrier& landed) {
        UNROLLED_FOR (int panel = 0; panel < AnyTile::kPanels;
                      panel++, corner.column += AnyTile::kPanelColumns) {
            ptx::tma_load(tile.box(panel), map, corner, landed);
        }
    }

    static INLINE ptx::Corner key_corner(const Job& job, int step) {
        return {job.key_batch, job.key_head, job.key_offset + job.first_key + step * kStep, 0};
    }

    // By one warp.
    INLINE void load_queries_and_keys() const {
        typename QueryRing::Cursor q_at;
        typename KeyRing::Cursor at;
        for_each_job([&](const Job& job) {
            const Query first = args.problem.query(job, 0);
#pragma unroll 1
            for (int step = 0; step < job.steps; step++, at.next()) {
                if (ptx::elect_one()) {
                    load(shared.k[at.stage], args.k, key_corner(job, step),
                         shared.k_ring.acquire(at, sizeof(shared.k[0])));
                    if (step == 0) {
                        load(shared.q[q_at.stage], args.q, {first.batch, first.token, first.head, 0},
                             shared.q_ring.acquire(q_at, sizeof(shared.q[0])));
                    }
                }
                __syncwarp();
            }
            if (job.steps > 0) q_at.next();
        });
    }

    // By one warp. Rows past a sequence's end have weight 0, but may hold NaN, so they are cleared.
    INLINE void load_values() const {
        typename KeyRing::Cursor at;
        u32 ragged_parity = 0;
        for_each_job([&](const Job& job) {
            const bool ends_early = job.key_offset + job.keys < args.problem.key_capacity;
#pragma unroll 1
            for (int step = 0; step < job.steps; step++, at.next()) {
                auto& tile = shared.v[at.stage];
                const int keys = job.keys - job.first_key - step * kStep;
                const bool is_ragged = ends_early && keys < C::kKeys;
                ptx::Barrier& landed = is_ragged ? shared.ragged_v : shared.v_ring.full[at.stage];
                shared.v_ring.wait_until_empty(at);
                if (ptx::elect_one()) {
                    landed.arrive_expecting(sizeof(tile));
                    load(tile, args.v, key_corner(job, step), landed);
                }
                __syncwarp();
                if (!is_ragged) continue;
                landed.wait(ragged_parity);
                ragged_parity ^= 1;
                tile.clear_rows_from(keys);
                ptx::fence_shared_for_async();
                shared.v_ring.publish(at);
            }
        });
    }

    struct Consumer {
        Shared& shared;
        const int me;
        typename QueryRing::Cursor q_at;
        typename KeyRing::Cursor k_at, v_at;
        float s[C::kKeys / 2];
        u32 p[C::kKeys / 4];

        INLINE void wait_for_turn() const { ptx::named_sync(kTurnBarrier + me, 2 * ptx::kWarpgroupSize); }
        INLINE void pass_turn() const {
            ptx::named_arrive(kTurnBarrier + (me + 1 == kConsumers ? 0 : me + 1), 2 * ptx::kWarpgroupSize);
        }

        INLINE void start_scores() {
            ptx::pin(s);
            ptx::wgmma_fence();
            UNROLLED_FOR (int slice = 0; slice < C::kDim / 16; slice++) {
                ptx::Wgmma<C::kKeys>::template from_shared<T, false, false>(
                    s, shared.q[q_at.stage].template descriptor<false>(64 * me, slice),
                    shared.k[k_at.stage].template descriptor<false>(0, slice),
                    slice > 0 || StripScores<C>::kPresetsDots);
            }
            ptx::wgmma_commit();
        }
        template <int kPending>
        INLINE void finish_scores() {
            ptx::wgmma_wait<kPending>();
            ptx::pin(s);
            shared.k_ring.release(k_at.stage);
            k_at.next();
        }

        INLINE void start_values(Strip<C>& strip) {
            shared.v_ring.wait_until_full(v_at);
            ptx::pin(strip.o);
            ptx::pin(p);
            ptx::wgmma_fence();
            UNROLLED_FOR (int slice = 0; slice < C::kKeys / 16; slice++) {
                ptx::Wgmma<C::kDim>::template from_registers<T, true>(
                    strip.o, p + 4 * slice, shared.v[v_at.stage].template descriptor<true>(0, slice), true);
            }
            ptx::wgmma_commit();
        }
        INLINE void finish_values(Strip<C>& strip) {
            ptx::pin(s);
            ptx::wgmma_wait<0>();
            ptx::pin(strip.o);
            shared.v_ring.release(v_at.stage);
            v_at.next();
        }

        INLINE void round_weights() {
            UNROLLED_FOR (int i = 0; i < C::kKeys / 4; i++) p[i] = ptx::pack_pair<T>(s[2 * i], s[2 * i + 1]);
        }

        INLINE void attend(Strip<C>& strip, const Job& job, int steps) {
            int first_key = job.first_key;
            strip.scores.start_tile(s, first_key);
            shared.q_ring.wait_until_full(q_at);
            shared.k_ring.wait_until_full(k_at);
            start_scores();
            finish_scores<0>();
            strip.weigh(s, first_key);
            round_weights();
#pragma unroll 1
            for (int step = 1; step < steps; step++) {
                first_key += kStep;
                strip.scores.start_tile(s, first_key);
                ptx::pin(s);  // Whatever presets them is done before the turn.
                shared.k_ring.wait_until_full(k_at);
                wait_for_turn();
                start_scores();
                start_values(strip);
                pass_turn();
                finish_scores<1>();
                strip.weigh(s, first_key);
                finish_values(strip);
                round_weights();
                strip.rescale();
            }
            shared.q_ring.release(q_at.stage);
            q_at.next();
            start_values(strip);
            finish_values(strip);
        }

        // Keeps up with the rings and the turns, through the job's steps that its own rows do not need.
        INLINE void stand_by(const Job& job, int step) {
            if (step == 0 && job.steps > 0) pass_over(shared.q_ring, q_at);
#pragma unroll 1
            for (; step < job.steps; step++) {
                if (step > 0) wait_for_turn(), pass_turn();
                pass_over(shared.k_ring, k_at);
                pass_over(shared.v_ring, v_at);
            }
        }
        template <class AnyRing>
        static INLINE void pass_over(AnyRing& ring, typename AnyRing::Cursor& at) {
            ring.wait_until_full(at);
            __syncwarp();
            ring.release(at.stage);
            at.next();
        }
    };

    // `warp` counts from the first consumer warp.
    INLINE void consume(int warp) const {
        Consumer consumer = {shared, warp / 4};
        if (consumer.me == kConsumers - 1) consumer.pass_turn();
        for_each_job([&](const Job& job) {
            Strip<C> strip(args.problem, job, 16 * warp, &shared + 1);
            const int steps = args.problem.steps_of_rows(job, 64 * consumer.me, 64);
            if (steps > 0) consumer.attend(strip, job, steps);
            consumer.stand_by(job, steps);
            strip.store();
        });
        if (consumer.me == 0) consumer.wait_for_turn();  // Leaves no barrier half passed.
    }
};

template <class C>
__global__ void __launch_bounds__(Hopper<C>::kThreads, 1) hopper(const __grid_constant__ HopperArgs<C> args) {
    using Block = Hopper<C>;
    auto& shared = dynamic_shared<typename Block::Shared, C::kSharedBytes - Strip<C>::kScratchBytes>();
    const Block block = {args, shared};
    const int warp = ptx::warp();
    if (threadIdx.x == 0) {
        ptx::prefetch(args.q);
        ptx::prefetch(args.k);
        ptx::prefetch(args.v);
    }
    if (warp == 1) {
        if (ptx::lane() == 0) shared.ragged_v.init(1);
        shared.job_ring.init(4 * Block::kConsumers + 2);
        shared.q_ring.init(4 * Block::kConsumers);
        shared.k_ring.init(4 * Block::kConsumers);
        shared.v_ring.init(4 * Block::kConsumers);
    }
    __syncthreads();
    ptx::wait_for_previous_launch();

    if (warp < 4) {
        ptx::shrink_registers<Block::kProducerRegisters>();
        if (warp == 0) block.load_queries_and_keys();
        if (warp == 1) block.load_values();
        if (warp == 2) block.find_jobs();
    } else {
        ptx::grow_registers<Block::kConsumerRegisters>();
        block.consume(warp - 4);
    }
}

}  // namespace cuspear::attention

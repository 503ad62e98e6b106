// The key side with wgmma and TMA, for a positive scale and no mask array. One block on each SM.
//
// Warpgroup 0 loads: a warp each for k and v, for q and dout, and for the statistics. The two others own 64
// keys each and work on transposes, so that p' and ds' are operands in registers for dv and dk.
//
// With kFindsQueries, ds' also goes to shared memory. A step later, when both halves are there, each consumer
// multiplies 64 x 64 of ds k and adds it to the sums of dq. The delay lets the consumers run out of step, so
// that the tensor cores serve one while the other finds its weights.
//
// Options: T; kDim, the head dim rounded up to 16; kFindsQueries; kStages; kSharedBytes.
#pragma once
#include "attention/backward/query_sums.cuh"
#include "common/ring.cuh"
#include "common/shared_tile.cuh"
#include "ptx/reduce.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace cuspear::attention::backward {

template <class C>
struct HopperArgs {
    TensorMap q, k, v, dout;  // [batch, head, token, channel]
    View<typename C::T, 4> dk, dv;
    QuerySums dq;
    View<const float, 4> statistics;
    Side side;
    Divisor shares_per_head;  // As in the forward pass.
    int shares, tiles, mirrored;
    int group, dim;
    float rate, scale;
};

template <class C>
struct Hopper {
    using T = typename C::T;
    static constexpr int kChannels = ceil_div(C::kDim, 64) * 64, kKeys = 128,
                         kQueries = 2 * 64 * 64 / kChannels;
    static constexpr int kConsumerWarps = 8, kThreads = 3 * ptx::kWarpgroupSize;
    static constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
    static_assert(kChannels <= 128);
    static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 65536 / kThreads / 8 * 8 * 3);

    // All that the consumers need to know of a step, which spares their registers.
    struct StepStatistics {
        alignas(16) float offset[kQueries], delta[kQueries];
        const Statistics* peaks;  // The step's queries in global memory, or null if every peak is 0.
        int first_query, first_strip;

        // A quad's lane finds the values for its columns of 16 queries in one float4.
        static INLINE int place(int query) {
            return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
        }
    };
    using KeyRing = Ring<1>;
    using QueryRing = Ring<C::kStages>;
    using PairRing = Ring<2>;
    struct Shared {
        SharedTile<T, kKeys, kChannels> k, v;
        SharedTile<T, kQueries, kChannels> q[C::kStages], dout[C::kStages];
        SharedTile<T, kKeys, kQueries> ds[2];
        float4 dq[kConsumerWarps][kStripRows * 64 / 4];
        StepStatistics statistics[2];
        KeyRing key_ring;
        QueryRing query_ring;
        PairRing statistics_ring;                  // Each thread that writes or reads a stage arrives.
        PairRing ds_ring;                          // Every consumer warp arrives at both of its barriers.
        ptx::Barrier ragged_keys, ragged_queries;  // A loader arrives, and tiles land that it must clean.
    };

    const HopperArgs<C>& args;
    Shared& shared;

    template <class Visit>
    INLINE void for_each_job(Visit visit) const {
        for (int share = blockIdx.x, second = 0; share < args.shares;) {
            int rest = share;
            const int from_start = args.shares_per_head.split_off(rest),
                      from_end = args.tiles - 1 - from_start;
            const Job job = args.side.template job<kKeys, kQueries>(second ? from_end : from_start, rest);
            second = args.mirrored && !second && from_start < from_end;
            if (!second) share += gridDim.x;
            if (job.exists()) visit(job);
        }
    }

    // A job's steps cover one query head of the group after another.
    struct Step {
        int head, first_query;
    };
    template <class Visit>
    INLINE void for_each_step(Visit visit) const {
        for_each_job([&](const Job& job) {
#pragma unroll 1
            for (int head = job.head * args.group; head < (job.head + 1) * args.group; head++) {
#pragma unroll 1
                for (int i = 0; i < job.steps; i++) visit(job, Step{head, job.first_column + i * kQueries});
            }
        });
    }

    // One warp's loads of two tiles at a time. Rows of another sequence may hold NaN, so they are cleared.
    template <class AnyRing>
    struct Loader {
        AnyRing& ring;
        ptx::Barrier& ragged;
        const TensorMap &first_map, &second_map;
        typename AnyRing::Cursor at;
        u32 ragged_parity = 0;

        template <int kRows>
        INLINE void load(SharedTile<T, kRows, kChannels>& first, SharedTile<T, kRows, kChannels>& second,
                         ptx::Corner corner, int own_rows, bool is_packed) {
            const bool is_ragged = is_packed && own_rows < kRows;
            ptx::Barrier& landed = is_ragged ? ragged : ring.full[at.stage];
            ring.wait_until_empty(at);
            if (ptx::elect_one()) {
                landed.arrive_expecting(sizeof(first) + sizeof(second));
                UNROLLED_FOR (int panel = 0; panel < kChannels / 64; panel++, corner.column += 64) {
                    ptx::tma_load(first.box(panel), first_map, corner, landed);
                    ptx::tma_load(second.box(panel), second_map, corner, landed);
                }
            }
            __syncwarp();
            if (is_ragged) {
                landed.wait(ragged_parity);
                ragged_parity ^= 1;
                first.clear_rows_from(own_rows);
                second.clear_rows_from(own_rows);
                ptx::fence_shared_for_async();
                __syncwarp();
                if (ptx::elect_one()) ring.full[at.stage].arrive();
            }
            at.next();
        }
    };

    INLINE void load_keys() const {
        Loader<KeyRing> loader = {shared.key_ring, shared.ragged_keys, args.k, args.v};
        for_each_job([&](const Job& job) {
            if (job.steps == 0) return;
            loader.load(shared.k, shared.v, {job.batch, job.head, job.offset + job.first_row, 0},
                        job.rows - job.first_row, bool(args.side.packing.cu_seqlens));
        });
    }

    INLINE void load_queries() const {
        Loader<QueryRing> loader = {shared.query_ring, shared.ragged_queries, args.q, args.dout};
        for_each_step([&](const Job& job, Step step) {
            loader.load(shared.q[loader.at.stage], shared.dout[loader.at.stage],
                        {job.batch, step.head, job.offset + step.first_query, 0},
                        job.columns - step.first_query, bool(args.side.packing.cu_seqlens));
        });
    }

    INLINE void load_statistics() const {
        PairRing::Cursor at;
        for_each_step([&](const Job& job, Step step) {
            const auto* source = reinterpret_cast<const Statistics*>(
                args.statistics.at(job.batch, step.head, job.offset + step.first_query));
            Statistics queries[kQueries / kWarpSize];
            UNROLLED_FOR (int i = 0; i < kQueries / kWarpSize; i++)
                queries[i] = source[min(i * kWarpSize + ptx::lane(), job.columns - 1 - step.first_query)];
            shared.statistics_ring.wait_until_empty(at);
            StepStatistics& target = shared.statistics[at.stage];
            bool has_peaks = false;
            UNROLLED_FOR (int i = 0; i < kQueries / kWarpSize; i++) {
                const int place = i * kWarpSize + StepStatistics::place(ptx::lane());
                target.offset[place] = queries[i].offset;
                target.delta[place] = queries[i].delta;
                has_peaks |= queries[i].peak != 0.f;
            }
            has_peaks = __any_sync(kWholeWarp, has_peaks);
            if (ptx::lane() == 0) {
                target.peaks = has_peaks ? source : nullptr;
                target.first_query = step.first_query;
                target.first_strip = args.dq.number(job, step.head, step.first_query);
            }
            shared.statistics_ring.full[at.stage].arrive();
            at.next();
        });
    }

    // The descriptors of an operand's slices. They are worked out afresh for each product: left alone, the
    // compiler keeps all of them in registers for the whole job.
    template <bool kTransposed, class Tile>
    static INLINE auto slices(const Tile& tile, int mn = 0) {
        const u64 first = tile.template descriptor<kTransposed>(0, 0);
        u32 low[] = {u32(tile.template descriptor<kTransposed>(mn, 0))};
        ptx::pin(low);
        return [&tile, first, start = low[0]](int slice) {
            return first >> 32 << 32 |
                   (start + u32(tile.template descriptor<kTransposed>(0, slice)) - u32(first));
        };
    }

    struct Consumer {
        const Hopper& block;
        Shared& shared;
        const int warp, me;
        KeyRing::Cursor key_at;
        typename QueryRing::Cursor query_at;
        PairRing::Cursor pair_at;  // In the rings of statistics and of ds.
        int earlier_strip;         // Where this warp's dq of the step before goes; -1 if beyond the sequence.

        template <class KeyTile, class QueryTile>
        INLINE void start_dots(float (&dots)[kQueries / 2], const KeyTile& keys,
                               const QueryTile& queries) const {
            const auto a = slices<false>(keys, 64 * me);
            const auto b = slices<false>(queries);
            UNROLLED_FOR (int slice = 0; slice < C::kDim / 16; slice++) {
                ptx::Wgmma<kQueries>::template from_shared<T, false, false>(dots, a(slice), b(slice),
                                                                            slice > 0);
            }
            ptx::wgmma_commit();
        }

        template <class QueryTile>
        INLINE void start_weighted(float (&sums)[C::kDim / 2], const u32 (&weights)[kQueries / 4],
                                   const QueryTile& queries) const {
            const auto b = slices<true>(queries);
            UNROLLED_FOR (int slice = 0; slice < kQueries / 16; slice++) {
                ptx::Wgmma<C::kDim>::template from_registers<T, true>(sums, weights + 4 * slice, b(slice),
                                                                      true);
            }
        }

        // The consumers halve dq by its queries or by its channels, whichever number 128.
        INLINE int first_dq_query() const { return kQueries == 128 ? 64 * me : 0; }
        INLINE int first_dq_channel() const { return kQueries == 128 ? 0 : 64 * me; }

        // For the step before the one at `pair_at`.
        INLINE void wait_for_earlier_ds() const {
            shared.ds_ring.wait_until_full({pair_at.stage ^ 1, pair_at.parity ^ pair_at.stage ^ 1});
        }
        INLINE void start_dq(float (&dq)[32]) const {
            const auto a = slices<true>(shared.ds[pair_at.stage ^ 1], first_dq_query());
            const auto b = slices<true>(shared.k, first_dq_channel());
            UNROLLED_FOR (int slice = 0; slice < kKeys / 16; slice++) {
                ptx::Wgmma<64>::template from_shared<T, true, true>(dq, a(slice), b(slice), slice > 0);
            }
            ptx::wgmma_commit();
        }
        INLINE void add_dq(float (&dq)[32]) const {
            ptx::pin(dq);
            shared.ds_ring.release(pair_at.stage ^ 1);
            if (earlier_strip < 0) return;
            float4* target =
                block.args.dq.template strip<kChannels>(earlier_strip) + first_dq_channel() * kStripRows / 4;
            auto& staging = shared.dq[warp];
            if (ptx::elect_one()) ptx::tma_store_wait<0>();
            __syncwarp();
            UNROLLED_FOR (int i = 0; i < 8; i++)
                store_run<4>(reinterpret_cast<float*>(staging + i * kWarpSize + ptx::lane()), dq + 4 * i);
            ptx::fence_shared_for_async();
            __syncwarp();
            if (ptx::elect_one()) ptx::bulk_add(target, staging, sizeof(staging));
        }

        INLINE void share_ds(const u32 (&ds)[kQueries / 4]) const {
            shared.ds_ring.wait_until_empty(pair_at);
            UNROLLED_FOR (int slice = 0; slice < kQueries / 16; slice++) {
                const u32* words = ds + 4 * slice;
                const int row = warp * kStripRows + ptx::lane() % 16,
                          column = 16 * slice + ptx::lane() / 16 * 8;
                ptx::store_matrices(shared.ds[pair_at.stage].address(row, column),
                                    {words[0], words[1], words[2], words[3]});
            }
            ptx::fence_shared_for_async();
            __syncwarp();
            if (ptx::lane() == 0) shared.ds_ring.full[pair_at.stage].arrive();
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
        INLINE void weigh(float (&s)[kQueries / 2], const Job& job, int first_query, Keys shown,
                          const Statistics* peaks) const {
            if (peaks) {
                UNROLLED_FOR (int i = 0; i < kQueries / 2; i++) {
                    const int query = ptx::lane() % 4 * 2 + Side::column_of(i);
                    if (query < job.columns - first_query) s[i] -= peaks[query].peak;
                }
            }
            for_each_pair(shared.statistics[pair_at.stage].offset, [&](int i, float offset) {
                s[i] = ptx::exp2(fmaf(s[i], block.args.rate, offset));
            });
            ptx::pin(s);
            if (first_query < shown.begin || first_query + kQueries > shown.end)
                block.args.side.hide(s, job, job.first_row + warp * kStripRows, first_query, 0.f);
        }

        // One tile of queries. Unless it is the job's first, dq of the tile before is found too.
        template <bool kIsFirst>
        INLINE void take_step(float (&dk)[C::kDim / 2], float (&dv)[C::kDim / 2], const Job& job,
                              Keys shown) {
            constexpr bool kAddsEarlier = C::kFindsQueries && !kIsFirst;
            const auto &q = shared.q[query_at.stage], &dout = shared.dout[query_at.stage];
            const StepStatistics& statistics = shared.statistics[pair_at.stage];
            float s[kQueries / 2], dp[kQueries / 2], dq[32];
            u32 p[kQueries / 4], ds[kQueries / 4];

            shared.query_ring.wait_until_full(query_at);
            ptx::wgmma_fence();
            start_dots(s, shared.k, q);
            start_dots(dp, shared.v, dout);
            shared.statistics_ring.wait_until_full(pair_at);
            const Statistics* peaks = statistics.peaks;
            const int first_query = statistics.first_query,
                      my_strip = first_dq_query() / kStripRows + warp % 4;
            const int strip =
                first_query + my_strip * kStripRows < job.columns ? statistics.first_strip + my_strip : -1;
            ptx::wgmma_wait<1>();
            ptx::pin(s);
            weigh(s, job, first_query, shown, peaks);
            ptx::wgmma_wait<0>();
            ptx::pin(dp);
            for_each_pair(statistics.delta, [&](int i, float delta) { dp[i] = s[i] * (dp[i] - delta); });
            UNROLLED_FOR (int i = 0; i < kQueries / 4; i++) {
                p[i] = ptx::pack_pair<T>(s[2 * i], s[2 * i + 1]);
                ds[i] = ptx::pack_pair<T>(dp[2 * i], dp[2 * i + 1]);
            }
            ptx::pin(p);
            ptx::pin(ds);
            shared.statistics_ring.empty[pair_at.stage].arrive();

            if constexpr (kAddsEarlier) wait_for_earlier_ds();
            ptx::pin(dk);
            ptx::pin(dv);
            ptx::wgmma_fence();
            if constexpr (kAddsEarlier) start_dq(dq);
            start_weighted(dv, p, dout);
            start_weighted(dk, ds, q);
            ptx::wgmma_commit();
            if constexpr (C::kFindsQueries) share_ds(ds);
            if constexpr (kAddsEarlier) {
                ptx::wgmma_wait<1>();
                add_dq(dq);
            }
            earlier_strip = strip;
            ptx::wgmma_wait<0>();
            ptx::pin(dk);
            ptx::pin(dv);
            shared.query_ring.release(query_at.stage);
            query_at.next();
            pair_at.next();
        }

        INLINE void run(const Job& job) {
            const HopperArgs<C>& args = block.args;
            const int first_row = job.first_row + warp * kStripRows;
            float dk[C::kDim / 2] = {}, dv[C::kDim / 2] = {};
            if (job.steps > 0) {
                const Keys shown = args.side.visible_to_strip(job, first_row);
                shared.key_ring.wait_until_full(key_at);
                take_step<true>(dk, dv, job, shown);
#pragma unroll 1
                for (int left = job.steps * args.group - 1; left > 0; left--)
                    take_step<false>(dk, dv, job, shown);
                float dq[32];
                if constexpr (C::kFindsQueries) {
                    wait_for_earlier_ds();
                    ptx::wgmma_fence();
                    start_dq(dq);
                    ptx::wgmma_wait<0>();
                }
                shared.key_ring.release(key_at.stage);
                key_at.next();
                if constexpr (C::kFindsQueries) add_dq(dq);
            }
            store_strip(args.dk, job, first_row, args.dim, dk, args.scale);
            store_strip(args.dv, job, first_row, args.dim, dv, 1.f);
        }
    };

    // `warp` counts from the first consumer warp.
    INLINE void consume(int warp) const {
        Consumer consumer = {*this, shared, warp, warp / 4};
        for_each_job([&](const Job& job) { consumer.run(job); });
        if (ptx::elect_one()) ptx::tma_store_wait<0>();
    }
};

template <class C>
__global__ void __launch_bounds__(Hopper<C>::kThreads, 1) hopper(const __grid_constant__ HopperArgs<C> args) {
    using Block = Hopper<C>;
    auto& shared = dynamic_shared<typename Block::Shared, C::kSharedBytes>();
    const Block block = {args, shared};
    const int warp = ptx::warp();
    if (threadIdx.x == 0) {
        ptx::prefetch(args.q);
        ptx::prefetch(args.k);
        ptx::prefetch(args.v);
        ptx::prefetch(args.dout);
    }
    if (warp == 1) {
        if (ptx::lane() < 2) {
            (ptx::lane() ? shared.ragged_keys : shared.ragged_queries).init(1);
            shared.statistics_ring.full[ptx::lane()].init(kWarpSize);
            shared.statistics_ring.empty[ptx::lane()].init(Block::kConsumerWarps * kWarpSize);
            shared.ds_ring.full[ptx::lane()].init(Block::kConsumerWarps);
            shared.ds_ring.empty[ptx::lane()].init(Block::kConsumerWarps);
        }
        shared.key_ring.init(Block::kConsumerWarps);
        shared.query_ring.init(Block::kConsumerWarps);
    }
    __syncthreads();
    ptx::wait_for_previous_launch();

    if (warp < 4) {
        ptx::shrink_registers<Block::kProducerRegisters>();
        if (warp == 0) block.load_keys();
        if (warp == 1) block.load_queries();
        if (warp == 2) block.load_statistics();
    } else {
        ptx::grow_registers<Block::kConsumerRegisters>();
        block.consume(warp - 4);
    }
}

}  // namespace cuspear::attention::backward

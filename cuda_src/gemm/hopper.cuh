// out = epilogue(a b) with wgmma and TMA. One persistent block on each SM.
//
// Warpgroup 0 produces: one thread keeps a ring of stages full. The kConsumers others multiply, and one's
// epilogue runs beside the other's products. With kTakeTurns they own alternate tiles. Otherwise they share
// the rows of each tile, and each holds back its last kStagger steps until the one before has issued all of
// its own. With kDown = 2, two blocks on tiles one above the other share the loads of b. With kAcross = 2,
// two side by side share those of a.
//
// Options: those of stage.cuh and epilogue.cuh; kConsumers, kTakeTurns, kDown, kAcross, kSharedBytes;
// kStoreColumns, the width of the panels in which results are stored;
// kStoresByTma, if `out` is aligned well enough for that; kStagesAddend, if then the addend is that of
// staged_addend.cuh and not the epilogue's; kSwapped, if the product is the transpose of what `out` maps.
#pragma once
#include "common/strip_store.cuh"
#include "gemm/bias.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/hopper_mainloop.cuh"
#include "gemm/operand_loads.cuh"
#include "gemm/staged_addend.cuh"
#include "gemm/transposed_store.cuh"
#include "gemm/unaligned_store.cuh"
#include "ptx/grid.cuh"

namespace cuspear::gemm {

template <class C>
struct HopperArgs {
    OperandMaps a, b;  // If gated, b's inner axis is its two halves.
    Either<C::kStoresByTma, TensorMap, int> out;
    Either<C::kStagesAddend, TensorMap, int> addend;
    Epilogue<C> epilogue;
    Schedule schedule;
    BatchAxes follows;
};

template <class C>
struct Hopper {
    using Stage = gemm::Stage<C>;
    using Strip = gemm::Strip<C, C::kTileN>;
    using Store = StripStore<typename C::Out, C::kStoreColumns>;
    using Addend = StagedAddend<C, Strip::kColumns>;

    static constexpr int kCluster = C::kDown * C::kAcross,
                         kThreads = (1 + C::kConsumers) * ptx::kWarpgroupSize;
    static constexpr int kSharers = C::kTakeTurns ? 1 : C::kConsumers;  // Warpgroups on one tile.
    static constexpr int kStrips = C::kTileM / (64 * kSharers);
    static constexpr int kStages =
        (C::kSharedBytes - 4 * C::kConsumers * sizeof(Store)) / (sizeof(Stage) + 16);
    static constexpr int kProducerRegisters = C::kConsumers == 3 ? 32 : 40;
    static constexpr int kConsumerRegisters = C::kConsumers == 3 ? 160 : 232;
    static constexpr int kStagger = 3;  // A consumer that waits holds one more stage meanwhile.
    // Before a staged addend, an activation would need the bias of all the sums at once, which spills.
    static constexpr bool kStartsFromBias =
        C::kHasBias && C::kStagesAddend && !kSame<typename C::Activation, Identity>;
    static constexpr int kTurnBarrier = 1;   // And the next: a consumer may start its products.
    static constexpr int kStoreBarrier = 3;  // And the next two.
    static_assert(kProducerRegisters + C::kConsumers * kConsumerRegisters <=
                  (C::kConsumers == 3 ? 512 : 504));
    static_assert(kStages > kStagger && kStrips * 64 * kSharers == C::kTileM && kCluster <= 2);
    static_assert(!C::kSwapped || (C::kStoresByTma && !C::kGated && !C::kStagesAddend));
    static_assert(!C::kTakeTurns || C::kConsumers == 2);
    static_assert(!C::kGated || !C::kTransposedB);
    static_assert(!C::kStagesAddend || (C::kStoresByTma && Addend::kStages < kStages));

    using Bias = Either<C::kSwapped && C::kHasBias, RowBias<C, kStrips>, ColumnBias<C>>;
    using Ring = cuspear::Ring<kStages, kCluster>;
    struct Shared {
        Stage stages[kStages];
        Either<C::kSwapped, TransposedStore<typename C::Out, Store::kPanelColumns>[C::kConsumers],
               Store[4 * C::kConsumers]>
            stores;
        Ring ring;
    };

    const HopperArgs<C>& args;
    Shared& shared;

    static INLINE int down() { return blockIdx.x % C::kDown; }
    static INLINE int across() { return blockIdx.x % C::kAcross; }
    static INLINE int first_job() { return blockIdx.x / kCluster; }
    static INLINE int job_stride() { return gridDim.x / kCluster; }
    static INLINE int first_row(const Job& job) { return (job.tile_row * C::kDown + down()) * C::kTileM; }
    static INLINE int first_column(const Job& job) {
        return (job.tile_column * C::kAcross + across()) * Strip::kColumns;
    }

    using LoadsOfA = OperandLoads<Stage, C::kTileM, C::kTransposedA, C::kAcross>;
    using LoadsOfB = OperandLoads<Stage, Strip::kColumns, C::kTransposedB, C::kDown, C::kGated ? 2 : 1>;

    INLINE LoadsOfA loads_of_a(const Job& job) const {
        const int outer = job.outer * args.follows.a_outer, inner = job.inner * args.follows.a_inner;
        return {args.a, outer, inner, first_row(job), args.epilogue.m, across()};
    }
    INLINE LoadsOfB loads_of_b(const Job& job) const {
        const int outer = job.outer * args.follows.b_outer, inner = job.inner * args.follows.b_inner;
        return {args.b, outer, inner, first_column(job), args.epilogue.n, down()};
    }

    // By one thread, given its first job.
    INLINE void produce(Job job) const {
        typename Ring::Cursor at;
        for (int index = first_job(); index < args.schedule.jobs;
             job = args.schedule.job(index += job_stride())) {
            const LoadsOfA a = loads_of_a(job);
            const LoadsOfB b = loads_of_b(job);
            const int bytes = a.bytes() + b.bytes();
#pragma unroll 1
            for (int step = job.first_step; step < job.first_step + job.steps; step++, at.next()) {
                ptx::Barrier& landed = shared.ring.acquire(at, bytes);
                b.load(shared.stages[at.stage].b, step * Stage::kK, landed);
                a.load(shared.stages[at.stage].a, step * Stage::kK, landed);
            }
            if constexpr (C::kStagesAddend) {
                Addend::load(shared.stages, shared.ring, at, args.addend,
                             {job.outer, job.inner, first_row(job), first_column(job)});
            }
        }
    }

    // Turns kCount columns from `begin` on into results, in a warp's strips: 64 rows apart from `row` on.
    template <int kCount>
    INLINE void finish(Strip (&strips)[kStrips], const Job& job, int row, int begin) const {
        UNROLLED_FOR (int i = 0; i < kStrips; i++)
            strips[i].template finish<kCount>(args.epilogue, job, row + 64 * i, first_column(job), begin);
    }

    INLINE void store_panel(const typename C::Sum* d, const Job& job, int row, int column, int warp,
                            int& turn) const {
        if constexpr (C::kSwapped) {
            const ptx::Corner corner = {job.outer + job.split, job.inner, column, row - warp % 4 * 16};
            shared.stores[warp / 4].store_panel(turn, kStoreBarrier + warp / 4, args.out, corner, d);
        } else if constexpr (C::kStoresByTma) {
            shared.stores[warp].store_panel(turn, args.out, {job.outer + job.split, job.inner, row, column},
                                            d);
        } else {
            store_unaligned(shared.stores[warp].buffers[0], args.epilogue, job, row, column, d);
        }
    }

    // Finishes kCount columns from `begin` on, and stores the panel that ends with them. If they are fewer
    // than a panel, some columns are stored twice, which costs less than narrow panels throughout.
    template <int kCount>
    INLINE void finish_and_store(Strip (&strips)[kStrips], const Bias& bias, const Job& job, int row,
                                 int begin, int warp, int& turn) const {
        if constexpr (!kStartsFromBias) bias.template add<kCount>(strips, begin);
        if constexpr (!C::kStagesAddend) finish<kCount>(strips, job, row, begin);
        begin += kCount - Store::kPanelColumns;
        UNROLLED_FOR (int i = 0; i < kStrips; i++)
            store_panel(strips[i].d + begin / 2, job, row + 64 * i, first_column(job) + begin, warp, turn);
    }

    // `warp` counts from the first consumer warp.
    INLINE void consume(int warp) const {
        const int me = warp / 4, my_first_row = C::kTakeTurns ? 0 : me * 64 * kStrips;
        typename Ring::Cursor at;
        int store_turn = 0;
        for (int index = first_job(), count = 0; index < args.schedule.jobs; index += job_stride(), count++) {
            const Job job = args.schedule.job(index);
            if (C::kTakeTurns && count % 2 != me) {
                at.skip(job.steps + (C::kStagesAddend ? Addend::kStages : 0));
                continue;
            }
            Strip strips[kStrips];
            const int row_in_tile = my_first_row + warp % 4 * 16, row = first_row(job) + row_in_tile;
            const Bias bias(args.epilogue, row, first_column(job));
            if constexpr (kStartsFromBias) {
                strips[0].start(args.epilogue, first_column(job));
                UNROLLED_FOR (int i = 1; i < kStrips; i++) strips[i] = strips[0];
            }
            if (C::kTakeTurns && count > 0) ptx::named_sync(kTurnBarrier + me, 2 * ptx::kWarpgroupSize);
            // With no more steps than stages, a consumer could arrive for two tiles in a row.
            const bool staggers = kSharers > 1 && job.steps > kStages;
            const auto before_step = [&](int step) {
                if (staggers && me > 0 && step == job.steps - kStagger)
                    ptx::named_sync(kTurnBarrier + me - 1, 2 * ptx::kWarpgroupSize);
            };
            const auto issued = [&] {
                if (staggers && me + 1 < kSharers)
                    ptx::named_arrive(kTurnBarrier + me, 2 * ptx::kWarpgroupSize);
                // Before the turn passes, or the other consumer could get a lap ahead of these stages.
                if constexpr (C::kStagesAddend) Addend::wait(shared.ring, at);
                if (C::kTakeTurns && index + job_stride() < args.schedule.jobs)
                    ptx::named_arrive(kTurnBarrier + 1 - me, 2 * ptx::kWarpgroupSize);
            };
            multiply_stages(strips, kStartsFromBias, shared.stages, shared.ring, at, my_first_row, job.steps,
                            issued, before_step);
            if constexpr (C::kStagesAddend) {
                finish<Strip::kColumns>(strips, job, row, 0);
                Addend::add(strips, args.epilogue.beta, shared.stages, shared.ring, at, row_in_tile);
            }
            constexpr int kPanel = Store::kPanelColumns, kRest = Strip::kColumns % kPanel;
            UNROLLED_FOR (int begin = 0; begin + kPanel <= Strip::kColumns; begin += kPanel)
                finish_and_store<kPanel>(strips, bias, job, row, begin, warp, store_turn);
            if constexpr (kRest > 0)
                finish_and_store<kRest>(strips, bias, job, row, Strip::kColumns - kRest, warp, store_turn);
        }
        Store::drain();
    }
};

template <class C>
INLINE void run_hopper(const HopperArgs<C>& args) {
    using Block = Hopper<C>;
    const Block block = {args, dynamic_shared<typename Block::Shared, C::kSharedBytes>()};
    const int warp = ptx::warp();
    // A short product's time is mostly latency, so three warps share the set-up.
    Job first = {};
    if (warp == 0) {
        if (ptx::lane() == 0) {
            ptx::prefetch(args.b.whole);
            ptx::prefetch(args.a.whole);
        }
        first = args.schedule.job(Block::first_job());
        block.loads_of_a(first).prefetch_edge_map();
        block.loads_of_b(first).prefetch_edge_map();
    } else if (warp == 1) {
        block.shared.ring.init(4 * Block::kSharers);
    } else if (threadIdx.x == 2 * kWarpSize) {
        if constexpr (C::kStoresByTma) ptx::prefetch(args.out);
        if constexpr (C::kStagesAddend) ptx::prefetch(args.addend);
    }
    ptx::cluster_sync<Block::kCluster>();
    ptx::wait_for_previous_launch();

    if (warp < 4) {
        if constexpr (C::kConsumers > 1) ptx::shrink_registers<Block::kProducerRegisters>();
        if (warp == 0 && ptx::elect_one()) block.produce(first);
    } else {
        if constexpr (C::kConsumers > 1) ptx::grow_registers<Block::kConsumerRegisters>();
        block.consume(warp - 4);
    }
    // No block may exit while its neighbour can still arrive at its barriers.
    if constexpr (Block::kCluster > 1) ptx::cluster_sync<Block::kCluster>();
}

// Two entry points, because even a cluster of one block makes a launch half a microsecond slower.
template <class C>
__global__ void __launch_bounds__(Hopper<C>::kThreads, 1) hopper(const __grid_constant__ HopperArgs<C> args) {
    static_assert(Hopper<C>::kCluster == 1);
    run_hopper(args);
}

template <class C>
__global__ void __launch_bounds__(Hopper<C>::kThreads, 1) __cluster_dims__(Hopper<C>::kCluster, 1, 1)
    hopper_paired(const __grid_constant__ HopperArgs<C> args) {
    run_hopper(args);
}

}  // namespace cuspear::gemm

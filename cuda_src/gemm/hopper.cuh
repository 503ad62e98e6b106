// out = epilogue(a b) with wgmma and TMA. One persistent block on each SM.
//
// Warpgroup 0 produces: one thread keeps a ring of stages full. The kConsumers others multiply. They share
// the rows of each tile or, with kTakeTurns, own alternate tiles, so that one's epilogue runs beside the
// other's products. Two blocks may form a cluster: on tiles one above the other (kClusterM = 2) they share
// the loads of b, and side by side (kClusterN = 2) those of a.
//
// Options: those of stage.cuh and epilogue.cuh; kConsumers, kTakeTurns, kClusterM, kClusterN, kSharedBytes;
// kStoresByTma, if `out` is aligned well enough for that; kStagesAddend, if then the addend is that of
// staged_addend.cuh and not the epilogue's.
#pragma once
#include "common/strip_store.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/hopper_mainloop.cuh"
#include "gemm/staged_addend.cuh"
#include "ptx/grid.cuh"

namespace cuspear::gemm {

template <class C>
struct HopperArgs {
    TensorMap a, b;  // [outer, inner, as stored]. If gated, b's inner axis is its two halves.
    Either<C::kStoresByTma, TensorMap, int> out;
    Either<C::kStagesAddend, TensorMap, int> addend;
    Epilogue<C> epilogue;
    Schedule schedule;
    struct {
        int a_outer, a_inner, b_outer, b_inner;  // 1, or 0 where that operand is broadcast.
    } follows;
    int stage_bytes;  // Less than a Stage if a has few rows: its box is cut, as TMA is slow to fill in zeros.
};

template <class C>
struct Hopper {
    using Stage = gemm::Stage<C>;
    using Strip = gemm::Strip<C, C::kTileN>;
    using Store = StripStore<typename C::Out, Strip::kColumns>;
    using Addend = StagedAddend<C, Strip::kColumns>;

    static constexpr int kCluster = C::kClusterM * C::kClusterN,
                         kThreads = (1 + C::kConsumers) * ptx::kWarpgroupSize;
    static constexpr int kSharers = C::kTakeTurns ? 1 : C::kConsumers;  // Warpgroups on one tile.
    static constexpr int kStrips = C::kTileM / (64 * kSharers);
    static constexpr int kStages =
        (C::kSharedBytes - 4 * C::kConsumers * sizeof(Store)) / (sizeof(Stage) + 16);
    static constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
    static constexpr int kTurnBarrier = 1;  // And the next: a consumer may start its products.
    static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 3 * 168 && C::kConsumers <= 2);
    static_assert(kStages >= 3 && kStrips * 64 * kSharers == C::kTileM && kCluster <= 2);
    static_assert(!C::kTakeTurns || C::kConsumers == 2);
    static_assert(!C::kGated || !C::kTransposedB);
    static_assert(!C::kStagesAddend || (C::kStoresByTma && Addend::kStages < kStages));

    using Ring = cuspear::Ring<kStages, kCluster>;
    struct Shared {
        Stage stages[kStages];
        Store stores[4 * C::kConsumers];
        Ring ring;
    };

    const HopperArgs<C>& args;
    Shared& shared;

    static INLINE int rank() { return blockIdx.x % kCluster; }
    static INLINE int first_job() { return blockIdx.x / kCluster; }
    static INLINE int job_stride() { return gridDim.x / kCluster; }
    static INLINE int first_row(const Job& job) { return place<C::kClusterM>(job.tile_row) * C::kTileM; }
    static INLINE int first_column(const Job& job) {
        return place<C::kClusterN>(job.tile_column) * Strip::kColumns;
    }
    template <int kBlocks>
    static INLINE int place(int cluster_tile) {
        return cluster_tile * kBlocks + rank() % kBlocks;
    }

    // Each of the kBlocks that need this tile loads its share of the stored rows, for all of them.
    template <int kBlocks, bool kTransposed, int kExtent, class Tile>
    static INLINE void load(Tile& tile, const TensorMap& map, int outer, int inner, int first, int k,
                            ptx::Barrier& landed) {
        const int row = rank() % kBlocks * ((kTransposed ? Stage::kK : kExtent) / kBlocks);
        UNROLLED_FOR (int panel = 0; panel < Tile::kPanels; panel++) {
            const ptx::Corner corner = kTransposed ? ptx::Corner{outer, inner, k + row, first + 64 * panel}
                                                   : ptx::Corner{outer, inner, first + row, k};
            ptx::tma_load<kBlocks>(tile.box(panel, row), map, corner, landed);
        }
    }

    INLINE void load_stage(Stage& stage, const Job& job, int k, ptx::Barrier& landed) const {
        const auto& follows = args.follows;
        load<C::kClusterN, C::kTransposedA, C::kTileM>(stage.a, args.a, job.outer * follows.a_outer,
                                                       job.inner * follows.a_inner, first_row(job), k,
                                                       landed);
        if constexpr (C::kGated) {
            for (int half = rank() % C::kClusterM; half < 2; half += C::kClusterM) {
                const ptx::Corner corner = {0, half, first_column(job), k};
                ptx::tma_load<C::kClusterM>(stage.b.box(0, half * Strip::kColumns), args.b, corner, landed);
            }
        } else {
            load<C::kClusterM, C::kTransposedB, C::kTileN>(stage.b, args.b, job.outer * follows.b_outer,
                                                           job.inner * follows.b_inner, first_column(job), k,
                                                           landed);
        }
    }

    INLINE void produce() const {
        typename Ring::Cursor at;
        for (int index = first_job(); index < args.schedule.jobs; index += job_stride()) {
            const Job job = args.schedule.job(index);
#pragma unroll 1
            for (int step = job.first_step; step < job.first_step + job.steps; step++, at.next()) {
                ptx::Barrier& landed = shared.ring.acquire(at, args.stage_bytes);
                load_stage(shared.stages[at.stage], job, step * Stage::kK, landed);
            }
            if constexpr (C::kStagesAddend) {
                Addend::load(shared.stages, shared.ring, at, args.addend,
                             {job.outer, job.inner, first_row(job), first_column(job)});
            }
        }
    }

    INLINE void store(Strip& strip, const Job& job, int row, int warp, int& turn) const {
        const int column = first_column(job);
        if constexpr (C::kStoresByTma) {
            UNROLLED_FOR (int begin = 0; begin < Strip::kColumns; begin += Store::kPanelColumns) {
                if constexpr (!C::kStagesAddend)
                    strip.finish(args.epilogue, job, row, column, begin, begin + Store::kPanelColumns);
                const ptx::Corner corner = {job.outer + job.split, job.inner, row, column + begin};
                shared.stores[warp].store_panel(turn, args.out, corner, strip.d + begin / 2);
            }
        } else {
            strip.finish_and_store(args.epilogue, job, row, column);
        }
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
            if constexpr (C::kHasBias) {
                strips[0].start(args.epilogue, first_column(job));
                UNROLLED_FOR (int i = 1; i < kStrips; i++) strips[i] = strips[0];
            }
            if (C::kTakeTurns && count > 0) ptx::named_sync(kTurnBarrier + me, 2 * ptx::kWarpgroupSize);
            multiply_stages(strips, C::kHasBias, shared.stages, shared.ring, at, my_first_row, job.steps,
                            [&] {
                                // Before the turn passes, or the other consumer could get a lap ahead of
                                // these stages.
                                if constexpr (C::kStagesAddend) Addend::wait(shared.ring, at);
                                if (C::kTakeTurns && index + job_stride() < args.schedule.jobs) {
                                    ptx::named_arrive(kTurnBarrier + 1 - me, 2 * ptx::kWarpgroupSize);
                                }
                            });
            const int row = my_first_row + warp % 4 * 16;
            if constexpr (C::kStagesAddend) {
                UNROLLED_FOR (int i = 0; i < kStrips; i++)
                    strips[i].finish(args.epilogue, job, first_row(job) + row + 64 * i, first_column(job), 0,
                                     Strip::kColumns);
                Addend::add(strips, args.epilogue.beta, shared.stages, shared.ring, at, row);
            }
            UNROLLED_FOR (int i = 0; i < kStrips; i++)
                store(strips[i], job, first_row(job) + row + 64 * i, warp, store_turn);
        }
        Store::drain();
    }
};

template <class C>
INLINE void run_hopper(const HopperArgs<C>& args) {
    using Block = Hopper<C>;
    const Block block = {args, dynamic_shared<typename Block::Shared, C::kSharedBytes>()};
    const int warp = ptx::warp();
    if (threadIdx.x == 0) {
        ptx::prefetch(args.a);
        ptx::prefetch(args.b);
        if constexpr (C::kStoresByTma) ptx::prefetch(args.out);
        if constexpr (C::kStagesAddend) ptx::prefetch(args.addend);
    }
    if (warp == 1) block.shared.ring.init(4 * Block::kSharers);
    ptx::cluster_sync<Block::kCluster>();
    ptx::wait_for_previous_launch();

    if (warp < 4) {
        if constexpr (C::kConsumers == 2) ptx::shrink_registers<Block::kProducerRegisters>();
        if (warp == 0 && ptx::elect_one()) block.produce();
    } else {
        if constexpr (C::kConsumers == 2) ptx::grow_registers<Block::kConsumerRegisters>();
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

// out = epilogue(a b) with wgmma and TMA. One persistent block on each SM.
//
// Warpgroup 0 produces: one thread keeps a ring of stages full. The kConsumers others multiply. They share
// the rows of each tile or, with kTakeTurns, own alternate tiles, so that one's epilogue runs beside the
// other's products. The kCluster blocks of a cluster take tiles one above the other and share the loads of b.
//
// Options: those of stage.cuh and epilogue.cuh; kConsumers, kTakeTurns, kCluster, kSharedBytes;
// kStoresByTma, if `out` is aligned well enough for that.
#pragma once
#include "common/strip_store.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/hopper_mainloop.cuh"
#include "ptx/grid.cuh"

namespace cuspear::gemm {

template <class C>
struct HopperArgs {
    TensorMap a, b;  // [outer, inner, as stored]. If gated, b's inner axis is its two halves.
    Either<C::kStoresByTma, TensorMap, int> out;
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

    static constexpr int kSharers = C::kTakeTurns ? 1 : C::kConsumers;  // Warpgroups on one tile.
    static constexpr int kStrips = C::kTileM / (64 * kSharers);
    static constexpr int kStages =
        (C::kSharedBytes - 4 * C::kConsumers * sizeof(Store)) / (sizeof(Stage) + 16);
    static constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
    static constexpr int kTurnBarrier = 1;  // And the next: a consumer may start its products.
    static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 3 * 168 && C::kConsumers <= 2);
    static_assert(kStages >= 3 && kStrips * 64 * kSharers == C::kTileM && C::kCluster <= 2);
    static_assert(!C::kTakeTurns || C::kConsumers == 2);
    static_assert(!C::kGated || !C::kTransposedB);

    using Ring = cuspear::Ring<kStages, C::kCluster>;
    struct Shared {
        Stage stages[kStages];
        Store stores[4 * C::kConsumers];
        Ring ring;
    };

    const HopperArgs<C>& args;
    Shared& shared;

    static INLINE int rank() { return blockIdx.x % C::kCluster; }
    static INLINE int first_job() { return blockIdx.x / C::kCluster; }
    static INLINE int job_stride() { return gridDim.x / C::kCluster; }
    static INLINE int first_row(const Job& job) { return (job.tile_row * C::kCluster + rank()) * C::kTileM; }
    static INLINE int first_column(const Job& job) { return job.tile_column * Strip::kColumns; }

    INLINE void load_a(Stage& stage, const Job& job, int k, ptx::Barrier& landed) const {
        const int outer = job.outer * args.follows.a_outer, inner = job.inner * args.follows.a_inner;
        if constexpr (C::kTransposedA) {
            UNROLLED_FOR (int panel = 0; panel < C::kTileM / 64; panel++) {
                ptx::tma_load(stage.a.box(panel), args.a, {outer, inner, k, first_row(job) + 64 * panel},
                              landed);
            }
        } else {
            ptx::tma_load(stage.a.box(0), args.a, {outer, inner, first_row(job), k}, landed);
        }
    }

    // Each block of the cluster loads its share of the stored rows, for all.
    INLINE void load_b(Stage& stage, const Job& job, int k, ptx::Barrier& landed) const {
        const int outer = job.outer * args.follows.b_outer, inner = job.inner * args.follows.b_inner;
        const auto load = [&](int panel, int row, ptx::Corner corner) {
            ptx::tma_load<C::kCluster>(stage.b.box(panel, row), args.b, corner, landed);
        };
        if constexpr (C::kTransposedB) {
            const int row = rank() * (Stage::kK / C::kCluster);
            UNROLLED_FOR (int panel = 0; panel < C::kTileN / 64; panel++) {
                load(panel, row, {outer, inner, k + row, first_column(job) + 64 * panel});
            }
        } else if constexpr (C::kGated) {
            for (int half = rank(); half < 2; half += C::kCluster) {
                load(0, half * Strip::kColumns, {0, half, first_column(job), k});
            }
        } else {
            const int row = rank() * (C::kTileN / C::kCluster);
            load(0, row, {outer, inner, first_column(job) + row, k});
        }
    }

    INLINE void produce() const {
        typename Ring::Cursor at;
        for (int index = first_job(); index < args.schedule.jobs; index += job_stride()) {
            const Job job = args.schedule.job(index);
#pragma unroll 1
            for (int step = job.first_step; step < job.first_step + job.steps; step++, at.next()) {
                ptx::Barrier& landed = shared.ring.acquire(at, args.stage_bytes);
                load_a(shared.stages[at.stage], job, step * Stage::kK, landed);
                load_b(shared.stages[at.stage], job, step * Stage::kK, landed);
            }
        }
    }

    INLINE void store(Strip& strip, const Job& job, int row, int warp, int& turn) const {
        const int column = first_column(job);
        if constexpr (C::kStoresByTma) {
            UNROLLED_FOR (int begin = 0; begin < Strip::kColumns; begin += Store::kPanelColumns) {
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
                at.skip(job.steps);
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
                                if (C::kTakeTurns && index + job_stride() < args.schedule.jobs) {
                                    ptx::named_arrive(kTurnBarrier + 1 - me, 2 * ptx::kWarpgroupSize);
                                }
                            });
            UNROLLED_FOR (int i = 0; i < kStrips; i++) {
                store(strips[i], job, first_row(job) + my_first_row + 64 * i + warp % 4 * 16, warp,
                      store_turn);
            }
        }
        Store::drain();
    }
};

template <class C>
__global__ void __launch_bounds__((1 + C::kConsumers) * ptx::kWarpgroupSize, 1)
    __cluster_dims__(C::kCluster, 1, 1) hopper(const __grid_constant__ HopperArgs<C> args) {
    using Block = Hopper<C>;
    const Block block = {args, dynamic_shared<typename Block::Shared, C::kSharedBytes>()};
    const int warp = ptx::warp();
    if (threadIdx.x == 0) {
        ptx::prefetch(args.a);
        ptx::prefetch(args.b);
        if constexpr (C::kStoresByTma) ptx::prefetch(args.out);
    }
    if (warp == 1) block.shared.ring.init(4 * Block::kSharers);
    ptx::cluster_sync<C::kCluster>();
    ptx::wait_for_previous_launch();

    if (warp < 4) {
        if constexpr (C::kConsumers == 2) ptx::shrink_registers<Block::kProducerRegisters>();
        if (warp == 0 && ptx::elect_one()) block.produce();
    } else {
        if constexpr (C::kConsumers == 2) ptx::grow_registers<Block::kConsumerRegisters>();
        block.consume(warp - 4);
    }
    // No block may exit while its neighbour can still arrive at its barriers.
    if constexpr (C::kCluster > 1) ptx::cluster_sync<C::kCluster>();
}

}  // namespace cuspear::gemm

// out = epilogue(a b) with wgmma for tf32 or int8, where N is the contiguous axis of b.
//
// From shared memory, wgmma reads these types only along K. But its A operand may come from registers, so
// this kernel makes the transposed product: two consumer warpgroups each gather 64 columns of b as A, and the
// rows of a are B. Warpgroup 0 keeps a ring of stages full, as in hopper.cuh. One persistent block on each
// SM.
//
// Options: those of epilogue.cuh, but kGated; T, kTileM, kSharedBytes.
#pragma once
#include "common/ring.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/operand_loads.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"

namespace cuspear::gemm {

template <class C>
struct HopperGatherArgs {
    OperandMaps a, b;
    Epilogue<C> epilogue;
    Schedule schedule;
    BatchAxes follows;
};

template <class C>
struct HopperGather {
    using T = typename C::T;
    using Sum = typename C::Sum;
    static constexpr int kTileN = 128, kThreads = 3 * ptx::kWarpgroupSize;
    static constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
    static_assert(!kIsHalf<T> && !C::kGated);

    struct Stage {
        static constexpr int kK = 128 / sizeof(T), kSlices = 4;
        SharedTile<T, C::kTileM, kK> a;
        SharedTile<T, kK, kTileN> b;
    };
    static constexpr int kStages = C::kSharedBytes / (sizeof(Stage) + 16);
    using Ring = cuspear::Ring<kStages>;
    struct Shared {
        Stage stages[kStages];
        Ring ring;
    };
    using Fragments = u32[Stage::kSlices][4];

    const HopperGatherArgs<C>& args;
    Shared& shared;

    // By one thread.
    INLINE void produce() const {
        const auto& follows = args.follows;
        typename Ring::Cursor at;
        for (int index = blockIdx.x; index < args.schedule.jobs; index += gridDim.x) {
            const Job job = args.schedule.job(index);
            const OperandLoads<Stage, C::kTileM, false, 1> a = {args.a,
                                                                job.outer * follows.a_outer,
                                                                job.inner * follows.a_inner,
                                                                job.tile_row * C::kTileM,
                                                                args.epilogue.m,
                                                                0};
            const OperandLoads<Stage, kTileN, true, 1> b = {args.b,
                                                            job.outer * follows.b_outer,
                                                            job.inner * follows.b_inner,
                                                            job.tile_column * kTileN,
                                                            args.epilogue.n,
                                                            0};
            const int bytes = a.bytes() + b.bytes();
#pragma unroll 1
            for (int step = job.first_step; step < job.first_step + job.steps; step++, at.next()) {
                ptx::Barrier& landed = shared.ring.acquire(at, bytes);
                b.load(shared.stages[at.stage].b, step * Stage::kK, landed);
                a.load(shared.stages[at.stage].a, step * Stage::kK, landed);
            }
        }
    }

    // A lane's two rows of A are this column of the tile and the next. For tf32, each half of the warp takes
    // runs that lie 64 bytes apart, which the swizzle of four rows then spreads over all the banks.
    static INLINE int my_column(int warp) {
        const int quad = ptx::lane() / 4;
        if constexpr (sizeof(T) == 1) return 16 * warp + 2 * quad;
        return warp / 2 * 32 + quad / 2 % 2 * 16 + warp % 2 * 8 + quad / 4 * 4 + quad % 2 * 2;
    }

    static INLINE void gather(Fragments& fragments, Stage& stage, int warp) {
        using Tile = decltype(stage.b);
        const int lane = ptx::lane();
        UNROLLED_FOR (int slice = 0; slice < Stage::kSlices; slice++) {
            u32(&words)[4] = fragments[slice];
            if constexpr (sizeof(T) == 4) {
                UNROLLED_FOR (int half = 0; half < 2; half++) {
                    const T* pair = stage.b.at(4 * half + lane % 4, my_column(warp)) +
                                    slice * Tile::kSlice * Tile::kPanelColumns;
                    load_run<2>(words + 2 * half, reinterpret_cast<const u32*>(pair));
                }
            } else {
                // A transposed load gives a lane two k of both its columns, so two matrices make a run of
                // four. Lanes 2 and 3 of a quad get theirs in the other order, or rows would share their
                // banks.
                const int k = lane / 16 * 16 + lane % 8 / 2 * 4 + (lane / 8 ^ lane / 4) % 2 * 2 + lane % 2;
                u32 pairs[4];
                ptx::load_matrices<true>(
                    pairs, stage.b.address(k, 16 * warp) + Tile::offset(slice * Tile::kSlice, 0));
                const u32 even = lane % 4 < 2 ? 0x6420 : 0x2064;
                UNROLLED_FOR (int i = 0; i < 4; i++)
                    words[i] = __byte_perm(pairs[i / 2 * 2], pairs[i / 2 * 2 + 1], even + i % 2 * 0x1111);
            }
        }
    }

    // `warp` counts from the first consumer warp.
    INLINE void consume(int warp) const {
        const Epilogue<C>& epilogue = args.epilogue;
        typename Ring::Cursor at;
        for (int index = blockIdx.x; index < args.schedule.jobs; index += gridDim.x) {
            const Job job = args.schedule.job(index);
            const int column = job.tile_column * kTileN + my_column(warp);
            const Sum starts[] = {epilogue.start(column, 0), epilogue.start(column + 1, 0)};
            Sum d[C::kTileM / 2];
            UNROLLED_FOR (int i = 0; i < C::kTileM / 2; i++) d[i] = starts[i / 2 % 2];

            // ptxas allows no gathering during this warpgroup's own products, but the other's fill the gap.
#pragma unroll 1
            for (int step = 0; step < job.steps; step++, at.next()) {
                Stage& stage = shared.stages[at.stage];
                shared.ring.wait_until_full(at);
                Fragments fragments;
                gather(fragments, stage, warp);
                UNROLLED_FOR (auto& fragment : fragments) ptx::pin(fragment);
                ptx::pin(d);
                ptx::wgmma_fence();
                UNROLLED_FOR (int slice = 0; slice < Stage::kSlices; slice++) {
                    ptx::Wgmma<C::kTileM>::template from_registers<T, false>(
                        d, fragments[slice], stage.a.template descriptor<false>(0, slice), true);
                }
                ptx::wgmma_commit();
                ptx::wgmma_wait<0>();
                ptx::pin(d);
                shared.ring.release(at.stage);
            }

            const int first_row = job.tile_row * C::kTileM + ptx::lane() % 4 * 2;
            constexpr int kBatch = C::kTileM % 32 ? 4 : 8;  // The addend's loads for these rows overlap.
            UNROLLED_FOR (int begin = 0; begin < C::kTileM / 4; begin += kBatch) {
                Sum pairs[kBatch][2];
                const auto row = [&](int i) { return epilogue.row(job, first_row + i / 2 * 8 + i % 2); };
                UNROLLED_FOR (int i = begin; i < begin + kBatch; i++) {
                    UNROLLED_FOR (int j = 0; j < 2; j++) pairs[i - begin][j] = d[i / 2 * 4 + i % 2 + 2 * j];
                    row(i).template finish<2>(column, pairs[i - begin], nullptr);
                }
                UNROLLED_FOR (int i = 0; i < kBatch; i++) row(begin + i).template store<2>(column, pairs[i]);
            }
        }
    }
};

template <class C>
__global__ void __launch_bounds__(HopperGather<C>::kThreads, 1)
    hopper_gather(const __grid_constant__ HopperGatherArgs<C> args) {
    using Block = HopperGather<C>;
    const Block block = {args, dynamic_shared<typename Block::Shared, C::kSharedBytes>()};
    const int warp = ptx::warp();
    if (warp == 1) {
        block.shared.ring.init(8);
    } else if (threadIdx.x == 2 * kWarpSize) {
        ptx::prefetch(args.a.whole);
        ptx::prefetch(args.b.whole);
    }
    __syncthreads();
    ptx::wait_for_previous_launch();

    if (warp < 4) {
        ptx::shrink_registers<Block::kProducerRegisters>();
        if (warp == 0 && ptx::elect_one()) block.produce();
    } else {
        ptx::grow_registers<Block::kConsumerRegisters>();
        block.consume(warp - 4);
    }
}

}  // namespace cuspear::gemm

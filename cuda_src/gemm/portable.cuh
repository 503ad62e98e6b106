// out = epilogue(a b) with mma.sync, for sm_80 and newer. A block of 2 x 2 warps makes one tile.
//
// cp.async keeps a ring of stages ahead of the products, and each slice's fragments are loaded while the
// previous slice is multiplied. Any other instruction takes time from the tensor cores, so the loop is
// unrolled over a round of the ring, which makes most addresses constants, and the one step that may be
// ragged, the last along K, is taken first.
//
// Options: those of epilogue.cuh; T, kTileM, kTileN, kStages, kSharedBytes; kTransposedA,
// kSplitsSectorsA and the same for B, as in portable_operand.cuh.
#pragma once
#include "gemm/portable_operand.cuh"
#include "gemm/strip_exchange.cuh"
#include "ptx/grid.cuh"

namespace cuspear::gemm {

template <class C>
struct PortableArgs {
    View<const typename C::T, 4> a, b;  // [outer, inner, as stored], with 16-byte aligned rows.
    Epilogue<C> epilogue;
    Schedule schedule;
    int k;
};

template <class C>
struct Portable {
    using T = typename C::T;
    static constexpr int kWarpsM = 2, kWarpsN = 2, kThreads = kWarpsM * kWarpsN * kWarpSize;
    static constexpr int kSlices = 4;
    using A = PortableOperand<T, C::kTileM, 1, kThreads, C::kTransposedA, C::kSplitsSectorsA>;
    using B = PortableOperand<T, C::kTileN, C::kGated ? 2 : 1, kThreads, C::kTransposedB, C::kSplitsSectorsB>;
    using Strip = gemm::Strip<C, C::kTileN / kWarpsN>;
    static constexpr int kStrips = C::kTileM / kWarpsM / 16, kPairsOfB = C::kTileN / kWarpsN / 16;

    static_assert(kIsHalf<T> || !C::kTransposedA);

    struct Stage {
        A a;
        B b;  // If gated, the gate's rows and then as many of the other half.
    };

    // The exchanges take the ring's place once the sums are complete.
    union Shared {
        Stage stages[C::kStages];
        StripExchange<C, C::kTileN / kWarpsN> exchanges[kWarpsM * kWarpsN];
    };

    static INLINE int warp_row(int warp) { return warp / kWarpsN * (C::kTileM / kWarpsM); }
    static INLINE int warp_column(int warp) { return warp % kWarpsN * Strip::kColumns; }

    struct Fragments {
        u32 a[kStrips][4], b[kPairsOfB][4];

        INLINE void load(const Stage& stage, int slice, int warp) {
            const int odd = ptx::lane() / 8 % 2, upper = ptx::lane() / 16;  // Of this lane's matrix, of four.
            UNROLLED_FOR (int i = 0; i < kStrips; i++)
                stage.a.load(a[i], warp_row(warp) + 8 * odd, 16 * i, slice, upper);
            UNROLLED_FOR (int j = 0; j < kPairsOfB; j++) {
                const int column = 16 * j / Strip::kColumns * B::kHalf + 16 * j % Strip::kColumns;
                if constexpr (C::kTransposedB && kSame<T, float>) {
                    stage.b.gather_b(b[j], warp_column(warp), column, slice);
                } else {
                    stage.b.load(b[j], warp_column(warp) + 8 * upper, column, slice, odd);
                }
            }
        }

        INLINE void multiply(Strip (&strips)[kStrips]) {
            if constexpr (kSame<T, float>) {
                UNROLLED_FOR (int r = 0; r < 4; r++) {
                    UNROLLED_FOR (auto& fragment : a) fragment[r] = ptx::round_to_tf32(fragment[r]);
                    UNROLLED_FOR (auto& fragment : b) fragment[r] = ptx::round_to_tf32(fragment[r]);
                }
            }
            UNROLLED_FOR (int j = 0; j < 2 * kPairsOfB; j++) {
                UNROLLED_FOR (int along = 0; along < kStrips; along++) {
                    const int i = j % 2 ? kStrips - 1 - along : along;  // To and fro, reusing an operand.
                    ptx::mma<T>(strips[i].d + 4 * j, a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
                }
            }
        }
    };
};

template <class C>
__global__ void __launch_bounds__(Portable<C>::kThreads, 2)
    portable(const __grid_constant__ PortableArgs<C> args) {
    using Block = Portable<C>;
    using A = typename Block::A;
    using B = typename Block::B;
    constexpr int kStages = C::kStages, kSlices = Block::kSlices;
    auto& shared = dynamic_shared<typename Block::Shared, C::kSharedBytes>();
    auto& stages = shared.stages;
    const Epilogue<C>& epilogue = args.epilogue;
    const Job job = args.schedule.job(blockIdx.x);
    const typename A::Source a{args.a.at(job.outer, job.inner), args.a.stride[2], job.tile_row * C::kTileM,
                               epilogue.m};
    const typename B::Source b{args.b.at(job.outer, job.inner), args.b.stride[2], job.tile_column * B::kHalf,
                               epilogue.n};
    const int warp = ptx::warp();
    const int row = a.first + Block::warp_row(warp), column = b.first + Block::warp_column(warp);
    ptx::wait_for_previous_launch();

    const int last_k = (job.first_step + job.steps - 1) * A::kK;
    stages[0].a.copy_clipped(a, last_k, args.k);
    stages[0].b.copy_clipped(b, last_k, args.k);
    ptx::commit_copies();
    typename A::Copier a_copier(a, job.first_step * A::kK);
    typename B::Copier b_copier(b, job.first_step * B::kK);
    UNROLLED_FOR (int step = 1; step < kStages - 1; step++) {
        if (step < job.steps) {
            a_copier.copy(stages[step].a, step - 1, true);
            b_copier.copy(stages[step].b, step - 1, true);
        }
        ptx::commit_copies();
    }
    typename Block::Strip strips[Block::kStrips] = {};

    typename Block::Fragments fragments[2];
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    fragments[0].load(stages[0], 0, warp);

    // `spare` held the previous step. Every warp has read it by the sync before that step's last slice.
    const auto run_step = [&](int current, int steps_left) {
        auto& spare = stages[(current + kStages - 1) % kStages];
        const int ahead = current + kStages - 2;  // The copiers began one step late.
        const bool exists = steps_left >= kStages;
        UNROLLED_FOR (int slice = 0; slice < kSlices; slice++) {
            if (slice == kSlices - 1) {
                ptx::commit_copies();
                ptx::wait_for_copies<kStages - 2>();
                __syncthreads();
            }
            // After the last step this reads a stale stage, and nothing uses the result.
            const int next = (current + (slice + 1) / kSlices) % kStages;
            fragments[(slice + 1) % 2].load(stages[next], (slice + 1) % kSlices, warp);
            if (slice == 0) a_copier.copy(spare.a, ahead, exists);
            if (slice == 2) b_copier.copy(spare.b, ahead, exists);
            fragments[slice % 2].multiply(strips);
        }
    };
#pragma unroll 1
    for (int steps_left = job.steps; steps_left > 0; steps_left -= kStages) {
        UNROLLED_FOR (int current = 0; current < kStages; current++) {
            run_step(current, steps_left - current);
            if (current + 1 == steps_left) break;
        }
        a_copier.end_round(kStages);
        b_copier.end_round(kStages);
    }

    ptx::wait_for_copies<0>();  // The zeros of steps beyond the end.
    __syncthreads();
    shared.exchanges[warp].finish_and_store(strips, epilogue, job, row, column);
}

}  // namespace cuspear::gemm

// out = epilogue(a b) with mma.sync, for sm_80 and newer. A block of 2 x 2 warps makes one tile.
//
// cp.async keeps a ring of stages ahead of the products, and each slice's fragments are loaded while the
// previous slice is multiplied. Options: those of stage.cuh and epilogue.cuh; kSharedBytes.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/stage.cuh"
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
    using Stage = gemm::Stage<C>;
    using Strip = gemm::Strip<C, C::kTileN / 2>;
    static constexpr int kThreads = 128, kStrips = C::kTileM / 32, kPairsOfB = C::kTileN / 32;
    static constexpr int kStages = C::kSharedBytes / sizeof(Stage), kTileColumns = 2 * Strip::kColumns;
    static_assert(kStages >= 3 && (!C::kGated || !C::kTransposedB));

    struct Fragments {
        u32 a[kStrips][4], b[kPairsOfB][4];

        INLINE void load(const Stage& stage, int slice, int warp) {
            UNROLLED_FOR (int i = 0; i < kStrips; i++) {
                stage.a.template load_a<C::kTransposedA>(a[i], warp_row(warp) + 16 * i, slice);
            }
            UNROLLED_FOR (int j = 0; j < kPairsOfB; j++) {
                const int half = 16 * j / Strip::kColumns, column = 16 * j % Strip::kColumns;
                stage.b.template load_b<C::kTransposedB>(
                    b[j], half * kTileColumns + warp_column(warp) + column, slice);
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

    static INLINE int warp_row(int warp) { return warp / 2 * (C::kTileM / 2); }
    static INLINE int warp_column(int warp) { return warp % 2 * Strip::kColumns; }

    // Copies rows or columns [first, extent) of the operand's M or N axis, from `k` on.
    template <bool kWhole, bool kTransposed, int kFirstRow, int kCount, class Tile>
    static INLINE void copy(Tile& tile, const T* matrix, i64 stride, int first, int extent, int k,
                            int k_end) {
        if constexpr (kTransposed) {
            tile.template copy_async<kThreads, kWhole>(matrix + k * stride + first, stride, k_end - k,
                                                       extent - first);
        } else {
            const T* source = matrix + first * stride + k;
            tile.template copy_async<kThreads, kWhole, kFirstRow, kCount>(source, stride, extent - first,
                                                                          k_end - k);
        }
    }

    template <bool kWhole>
    static INLINE void load_a(Stage& stage, const PortableArgs<C>& args, const Job& job, int step) {
        if (!kWhole && step >= job.steps) return;
        copy<kWhole, C::kTransposedA, 0, C::kTileM>(
            stage.a, args.a.at(job.outer, job.inner), args.a.stride[2], job.tile_row * C::kTileM,
            args.epilogue.m, (job.first_step + step) * Stage::kK, args.k);
    }

    template <bool kWhole>
    static INLINE void load_b(Stage& stage, const PortableArgs<C>& args, const Job& job, int step) {
        if (!kWhole && step >= job.steps) return;
        const int k = (job.first_step + step) * Stage::kK, first = job.tile_column * kTileColumns;
        const int n = args.epilogue.n;
        const T* b = args.b.at(job.outer, job.inner);
        const i64 stride = args.b.stride[2];
        copy<kWhole, C::kTransposedB, 0, kTileColumns>(stage.b, b, stride, first, n, k, args.k);
        if constexpr (C::kGated)
            copy<kWhole, false, kTileColumns, kTileColumns>(stage.b, b + n * stride, stride, first, n, k,
                                                            args.k);
    }
};

template <class C>
__global__ void __launch_bounds__(128, 2) portable(const __grid_constant__ PortableArgs<C> args) {
    using Block = Portable<C>;
    constexpr int kStages = Block::kStages, kSlices = Block::Stage::kSlices;
    auto& stages = dynamic_shared<typename Block::Stage[kStages], C::kSharedBytes>();
    const Job job = args.schedule.job(blockIdx.x);
    const int warp = ptx::warp();
    const int row = job.tile_row * C::kTileM + Block::warp_row(warp);
    const int column = job.tile_column * Block::kTileColumns + Block::warp_column(warp);
    ptx::wait_for_previous_launch();

    for (int step = 0; step < kStages - 1; step++) {
        Block::template load_a<false>(stages[step], args, job, step);
        Block::template load_b<false>(stages[step], args, job, step);
        ptx::commit_copies();
    }
    typename Block::Strip strips[Block::kStrips];
    strips[0].start(args.epilogue, column);
    UNROLLED_FOR (int i = 1; i < Block::kStrips; i++) strips[i] = strips[0];

    typename Block::Fragments fragments[2];
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    fragments[0].load(stages[0], 0, warp);

    // `spare` held the previous step. Every warp has read it by the sync in that step's last slice.
    int step = 0, current = 0, spare = kStages - 1;
    const auto run_step = [&](auto whole) {
        UNROLLED_FOR (int slice = 0; slice < kSlices; slice++) {
            if (slice == kSlices - 1) {
                ptx::commit_copies();
                ptx::wait_for_copies<kStages - 2>();
                __syncthreads();
                spare = current;
                current = current == kStages - 1 ? 0 : current + 1;
            }
            // After the last step this reads a stale stage, and nothing uses the result.
            fragments[(slice + 1) % 2].load(stages[current], (slice + 1) % kSlices, warp);
            if (slice == 0) Block::template load_a<whole>(stages[spare], args, job, step + kStages - 1);
            if (slice == 2) Block::template load_b<whole>(stages[spare], args, job, step + kStages - 1);
            fragments[slice % 2].multiply(strips);
        }
    };
    // Away from the edges, the steps that are loaded before the last one are whole.
    const bool is_inside = (job.tile_row + 1) * C::kTileM <= args.epilogue.m &&
                           (job.tile_column + 1) * Block::kTileColumns <= args.epilogue.n;
    for (; is_inside && step < job.steps - kStages; step++) run_step(Flag<true>{});
    for (; step < job.steps; step++) run_step(Flag<false>{});

    UNROLLED_FOR (int i = 0; i < Block::kStrips; i++)
        strips[i].finish_and_store(args.epilogue, job, row + 16 * i, column);
}

}  // namespace cuspear::gemm

// out = epilogue(a b) in true float32, with no tensor cores, for any strides. A block makes one tile.
//
// A thread holds kRows x kSums sums, as squares of 4 x 4 spread evenly over the tile. The limit is the issue
// of instructions, so the loop over K has no branch and little but multiply-adds: each k's values are read
// while the previous one's are multiplied, and the copies for a later step are spread among them.
//
// Options: those of epilogue.cuh; kTileM, kTileN, kRows, kSums, kStages, kBlocksPerSm, kSharedBytes;
// kTransposedA, kPackedA and the same for B, as in fp32_operand.cuh.
#pragma once
#include "common/shared_tile.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/fp32_operand.cuh"
#include "ptx/grid.cuh"

namespace cuspear::gemm {

template <class C>
struct Fp32Args {
    View<const float, 4> a, b;  // [outer, inner, M or N, K]
    Epilogue<C> epilogue;
    Schedule schedule;
    int k;
};

template <class C>
struct Fp32 {
    static constexpr int kAcross = C::kTileN / C::kSums, kThreads = C::kTileM / C::kRows * kAcross;
    // The columns of the output that a block makes, and a thread.
    static constexpr int kColumns = C::kGated ? C::kTileN / 2 : C::kTileN, kResults = kColumns / kAcross;
    static_assert(kResults % 4 == 0 && kThreads % kWarpSize == 0);

    using A = Fp32Operand<C::kTileM, 1, kThreads, C::kTransposedA, C::kPackedA>;
    using B = Fp32Operand<C::kTileN, C::kGated ? 2 : 1, kThreads, C::kTransposedB, C::kPackedB>;
    struct Stage {
        A a;
        B b;  // If gated, the gate's rows and then as many of the other half.
    };

    // Copies a job's steps in order.
    struct Loader {
        static constexpr int kParts = A::Copier::kParts + B::Copier::kParts;
        typename A::Copier a;
        typename B::Copier b;
        int k = 0, end_k;  // From the job's first on.

        INLINE Loader(const Fp32Args<C>& args, const Job& job, int first_k)
            : a(args.a.at(job.outer, job.inner, 0, first_k), args.a.stride, job.tile_row * C::kTileM,
                args.epilogue.m),
              b(args.b.at(job.outer, job.inner, 0, first_k), args.b.stride, job.tile_column * kColumns,
                args.epilogue.n),
              end_k(min(args.k - first_k, job.steps * kFp32StepK)) {}

        INLINE void copy(Stage& stage, int part) {
            if (part < A::Copier::kParts) {
                a.copy(stage.a, part, k, end_k);
            } else {
                b.copy(stage.b, part - A::Copier::kParts, k, end_k);
            }
        }

        INLINE void end_step() {
            ptx::commit_copies();
            k += kFp32StepK;
        }
    };

    // Where a thread's first square is. A warp is up to 8 squares wide, and neighbouring lanes share their
    // reads of shared memory in pairs, so that each read takes the fewest passes through the banks.
    static constexpr int kLanesAcross = kAcross < 8 ? kAcross : 8, kLanesDown = kWarpSize / kLanesAcross;
    static constexpr int kWarpsAcross = kAcross / kLanesAcross;
    static INLINE int my_row() {
        return 4 * (threadIdx.x / kWarpSize / kWarpsAcross * kLanesDown + ptx::lane() / 2 % kLanesDown);
    }
    static INLINE int my_column() {
        const int in_warp = ptx::lane() / (2 * kLanesDown) * 2 + ptx::lane() % 2;
        return 4 * (threadIdx.x / kWarpSize % kWarpsAcross * kLanesAcross + in_warp);
    }

    struct Fragments {
        float a[C::kRows], b[C::kSums];

        INLINE void load(const Stage& stage, int k) {
            stage.a.load(a, k, my_row());
            stage.b.load(b, k, my_column());
        }

        // To and fro, so that each product shares an operand with the last and reads only two registers.
        INLINE void multiply(float (&sums)[C::kRows][C::kSums]) const {
            UNROLLED_FOR (int j = 0; j < C::kSums; j++) {
                UNROLLED_FOR (int along = 0; along < C::kRows; along++) {
                    const int i = j % 2 ? C::kRows - 1 - along : along;
                    sums[i][j] = fmaf(a[i], b[j], sums[i][j]);
                }
            }
        }
    };
};

template <class C>
__global__ void __launch_bounds__(Fp32<C>::kThreads, C::kBlocksPerSm)
    fp32(const __grid_constant__ Fp32Args<C> args) {
    using Block = Fp32<C>;
    constexpr int kStages = C::kStages, kParts = Block::Loader::kParts, kResults = Block::kResults;
    auto& stages = dynamic_shared<typename Block::Stage[kStages], C::kSharedBytes>();
    const Epilogue<C>& epilogue = args.epilogue;
    const Job job = args.schedule.job(blockIdx.x);
    const auto row_of = [&](int i) {
        return job.tile_row * C::kTileM + Block::my_row() + i / 4 * 4 * (C::kTileM / C::kRows) + i % 4;
    };
    const auto column_of = [&](int j) {
        return job.tile_column * Block::kColumns + Block::my_column() + j / 4 * 4 * Block::kAcross + j % 4;
    };
    typename Block::Loader loader(args, job, job.first_step * kFp32StepK);
    ptx::wait_for_previous_launch();

#pragma unroll 1
    for (int step = 0; step < kStages - 1; step++) {
        UNROLLED_FOR (int part = 0; part < kParts; part++) loader.copy(stages[step], part);
        loader.end_step();
    }
    float sums[C::kRows][C::kSums];
    UNROLLED_FOR (int j = 0; j < C::kSums; j++) {
        const float start = epilogue.start(column_of(j % kResults), j / kResults);
        UNROLLED_FOR (auto& row : sums) row[j] = start;
    }

    typename Block::Fragments fragments[2];
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    fragments[0].load(stages[0], 0);

    // `spare` held the previous step. Every warp has read it by the sync before that step's last k.
#pragma unroll 1
    for (int step = 0, current = 0, spare = kStages - 1; step < job.steps; step++) {
        UNROLLED_FOR (int k = 0; k < kFp32StepK; k++) {
            if (k == kFp32StepK - 1) {
                loader.end_step();
                ptx::wait_for_copies<kStages - 2>();
                __syncthreads();
                spare = current;
                current = current == kStages - 1 ? 0 : current + 1;
            }
            fragments[(k + 1) % 2].load(stages[current], (k + 1) % kFp32StepK);
            UNROLLED_FOR (int part = 0; part < kParts; part++) {
                if (part * (kFp32StepK - 1) / kParts == k) loader.copy(stages[spare], part);
            }
            fragments[k % 2].multiply(sums);
        }
    }

    UNROLLED_FOR (int i = 0; i < C::kRows; i++) {
        const auto row = epilogue.row(job, row_of(i));
        UNROLLED_FOR (int j = 0; j < kResults; j += 4)
            row.template finish<4>(column_of(j), sums[i] + j, sums[i] + j + (C::kGated ? kResults : 0));
        UNROLLED_FOR (int j = 0; j < kResults; j += 4) row.template store<4>(column_of(j), sums[i] + j);
    }
    ptx::wait_for_copies<0>();  // The zeros of steps beyond the end.
}

}  // namespace cuspear::gemm

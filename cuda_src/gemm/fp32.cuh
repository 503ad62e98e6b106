// out = epilogue(a b) in true float32, with no tensor cores, for any strides.
//
// 16 x 16 threads make a tile. Each holds squares of 4 x 4 sums, 64 rows and columns apart, so one 16-byte
// read of shared memory feeds 8 or more multiply-adds for each of its values.
// Options: those of epilogue.cuh; kTileM, kTileN, kSharedBytes; kTransposedA and kTransposedB as in
// stage.cuh.
#pragma once
#include "common/shared_tile.cuh"
#include "gemm/epilogue.cuh"
#include "ptx/grid.cuh"

namespace cuspear::gemm {

template <class C>
struct Fp32Args {
    View<const float, 4> a, b;  // [outer, inner, M or N, K]
    Epilogue<C> epilogue;
    Schedule schedule;
    int k;
};

constexpr int kFp32Threads = 256, kFp32StepK = 16, kFp32Stages = 3;

// [k][M or N]. The padding spreads the rows over the banks, for copies that transpose.
template <int kExtent, bool kTransposed>
struct Fp32Operand {
    alignas(16) float values[kFp32StepK][kExtent + 4];

    // Fills kCount places from kOffset on, with `count` rows of `source` that have `depth` values left.
    template <int kOffset, int kCount>
    INLINE void copy_async(const float* source, const i64 (&stride)[4], int count, int depth) {
        // Neighbouring threads read along the contiguous axis.
        constexpr int kAlongK = kTransposed ? kFp32Threads / 32 : 8, kAlongMN = kFp32Threads / kAlongK;
        const int mn = kTransposed ? threadIdx.x % 32 : threadIdx.x / 8;
        const int k = kTransposed ? threadIdx.x / 32 : threadIdx.x % 8;
        source += mn * stride[2] + k * stride[3];
        const u32 target = ptx::shared_address(&values[k][kOffset + mn]);
        UNROLLED_FOR (int dk = 0; dk < kFp32StepK; dk += kAlongK) {
            const float* at = source + dk * stride[3];
            const int rows = k + dk < depth ? count - mn : 0;
            UNROLLED_FOR (int i = 0; i < kCount; i += kAlongMN) {
                ptx::copy_async<4>(target + dk * sizeof(values[0]) + 4 * i, at, i < rows ? 4 : 0);
                at = ptx::advance(at, kAlongMN * stride[2]);
            }
        }
    }

    INLINE void load(float (&fragment)[kExtent / 16], int k, int first) const {
        UNROLLED_FOR (int i = 0; i < kExtent / 64; i++)
            load_run<4>(fragment + 4 * i, &values[k][first + 64 * i]);
    }
};

template <class C>
struct Fp32Stage {
    static constexpr int kColumns = C::kGated ? C::kTileN / 2 : C::kTileN;
    static_assert(kColumns % 64 == 0);
    Fp32Operand<C::kTileM, C::kTransposedA> a;
    Fp32Operand<C::kTileN, C::kTransposedB> b;

    INLINE void copy_async(const Fp32Args<C>& args, const Job& job, int step) {
        if (step < job.steps) {
            const int k = (job.first_step + step) * kFp32StepK, m = args.epilogue.m, n = args.epilogue.n;
            const int row = job.tile_row * C::kTileM, column = job.tile_column * kColumns;
            const float* gate = args.b.at(job.outer, job.inner, column, k);
            a.template copy_async<0, C::kTileM>(args.a.at(job.outer, job.inner, row, k), args.a.stride,
                                                m - row, args.k - k);
            b.template copy_async<0, kColumns>(gate, args.b.stride, n - column, args.k - k);
            if constexpr (C::kGated) {
                b.template copy_async<kColumns, kColumns>(gate + n * args.b.stride[2], args.b.stride,
                                                          n - column, args.k - k);
            }
        }
        ptx::commit_copies();
    }
};

template <class C>
__global__ void __launch_bounds__(kFp32Threads, 2) fp32(const __grid_constant__ Fp32Args<C> args) {
    constexpr int kRows = C::kTileM / 16, kSums = C::kTileN / 16, kResults = Fp32Stage<C>::kColumns / 16;
    auto& stages = dynamic_shared<Fp32Stage<C>[kFp32Stages], C::kSharedBytes>();
    const Job job = args.schedule.job(blockIdx.x);
    // A warp is 4 x 8 threads, so its reads of a and of b each take one pass through the banks.
    const int warp = threadIdx.x / kWarpSize, lane = ptx::lane();
    const int my_row = 4 * (warp / 2 * 4 + lane / 2 % 4),
              my_column = 4 * (warp % 2 * 8 + lane / 8 * 2 + lane % 2);
    const auto spread = [](int i) { return i / 4 * 64 + i % 4; };
    const int first_column = job.tile_column * Fp32Stage<C>::kColumns + my_column;
    ptx::wait_for_previous_launch();

    for (int step = 0; step < kFp32Stages - 1; step++) stages[step].copy_async(args, job, step);
    float sums[kRows][kSums];
    UNROLLED_FOR (int j = 0; j < kSums; j++) {
        const float start = args.epilogue.start(first_column + spread(j % kResults), j / kResults);
        UNROLLED_FOR (int i = 0; i < kRows; i++) sums[i][j] = start;
    }

    for (int step = 0, current = 0; step < job.steps; step++, current = (current + 1) % kFp32Stages) {
        ptx::wait_for_copies<kFp32Stages - 2>();
        __syncthreads();  // This step has landed, and every thread has finished with the previous one.
        stages[(current + kFp32Stages - 1) % kFp32Stages].copy_async(args, job, step + kFp32Stages - 1);
        UNROLLED_FOR (int k = 0; k < kFp32StepK; k++) {
            float a[kRows], b[kSums];
            stages[current].a.load(a, k, my_row);
            stages[current].b.load(b, k, my_column);
            UNROLLED_FOR (int i = 0; i < kRows; i++) {
                UNROLLED_FOR (int j = 0; j < kSums; j++) sums[i][j] = fmaf(a[i], b[j], sums[i][j]);
            }
        }
    }

    UNROLLED_FOR (int i = 0; i < kRows; i++) {
        const auto row = args.epilogue.row(job, job.tile_row * C::kTileM + my_row + spread(i));
        UNROLLED_FOR (int j = 0; j < kResults; j += 4) {
            row.template finish<4>(first_column + spread(j), sums[i] + j,
                                   sums[i] + j + (C::kGated ? kResults : 0));
            row.template store<4>(first_column + spread(j), sums[i] + j);
        }
    }
}

}  // namespace cuspear::gemm

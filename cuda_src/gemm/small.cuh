// out = epilogue(a b) for batches of matrices too small to fill a tile, with any strides.
//
// A warp makes 16 x 16 sums. It gathers mma.sync's operands from global memory an element at a time, which
// costs less here than a pipeline or an aligned copy. Options: T, kWarps; those of epilogue.cuh, but kGated.
#pragma once
#include "gemm/epilogue.cuh"
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"

namespace cuspear::gemm {

template <class C>
struct SmallArgs {
    View<const typename C::T, 4> a, b;
    Epilogue<C> epilogue;
    Schedule schedule;
    int k;
};

// A slice of K, from `first_k` on, of 16 rows from `first_row` on, as mma.sync's A operand. Rows beyond the
// edge repeat the last one, and their sums are dropped.
template <class T>
INLINE void gather_fragment(u32 (&fragment)[4], const View<const T, 4>& matrices, const Job& job,
                            int first_row, int rows, int first_k, int k) {
    constexpr int kPerWord = 4 / sizeof(T);
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        const int row = min(first_row + ptx::lane() / 4 + i % 2 * 8, rows - 1);
        const int first = first_k + (ptx::lane() % 4 + i / 2 * 4) * kPerWord;
        Run<T, kPerWord> word = {};
        UNROLLED_FOR (int j = 0; j < kPerWord; j++) {
            if (first + j < k) word.values[j] = *matrices.at(job.outer, job.inner, row, first + j);
        }
        memcpy(&fragment[i], &word, 4);
        if constexpr (kSame<T, float>) fragment[i] = ptx::round_to_tf32(fragment[i]);
    }
}

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize) small(const __grid_constant__ SmallArgs<C> args) {
    static_assert(!C::kGated);
    const int index = blockIdx.x * C::kWarps + ptx::warp();
    const Job job = args.schedule.job(index);
    const int row = job.tile_row * 16, column = job.tile_column * 16;
    ptx::wait_for_previous_launch();
    if (index >= args.schedule.jobs) return;

    Strip<C, 16> strip;
    strip.start(args.epilogue, column);
#pragma unroll 1
    for (int k = 0; k < args.k; k += 32 / sizeof(typename C::T)) {
        u32 a[4], b[4];
        gather_fragment(a, args.a, job, row, args.epilogue.m, k, args.k);
        gather_fragment(b, args.b, job, column, args.epilogue.n, k, args.k);
        UNROLLED_FOR (int half = 0; half < 2; half++)
            ptx::mma<typename C::T>(strip.d + 4 * half, a, b[half], b[half + 2]);
    }
    strip.finish_and_store(args.epilogue, job, row, column);
}

}  // namespace cuspear::gemm

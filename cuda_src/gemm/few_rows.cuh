// out = epilogue(a b) for up to 8 rows of a, as in decoding, where the time is that of reading b.
//
// A block takes 16 stored rows of b (if gated, 8 of each half) as mma.sync's A operand, and its warps share
// out K. Both operands go straight to registers: any order of K will do if they agree on it. Blocks need
// little shared memory, so they start beside the previous launch.
//
// Options: T, kWarps, kDepth (runs of 64 along K that a warp has in flight); those of epilogue.cuh.
#pragma once
#include "gemm/epilogue.cuh"
#include "ptx/address.cuh"
#include "ptx/grid.cuh"
#include "ptx/mma.cuh"

namespace cuspear::gemm {

template <class C>
struct FewRowsArgs {
    View<const typename C::T, 2> a, b;  // K is contiguous and aligned, and a multiple of 8.
    Epilogue<C> epilogue;
    int k;
};

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize)
    few_rows(const __grid_constant__ FewRowsArgs<C> args) {
    using T = typename C::T;
    using Eight = Pack<T, 8>;
    constexpr int kColumns = C::kGated ? 8 : 16, kStride = 64 * C::kWarps;
    __shared__ float partial[C::kWarps][4][kWarpSize];
    const Epilogue<C>& epilogue = args.epilogue;
    const int warp = threadIdx.x / kWarpSize, lane = ptx::lane(), group = lane / 4, quarter = lane % 4;
    const int column = blockIdx.x * kColumns + group, last = epilogue.n - 1;
    // Rows beyond an edge repeat the last one, and their sums are dropped.
    const T* a = args.a.at(min(group, epilogue.m - 1));
    const T* b[] = {args.b.at(min(column, last)),
                    args.b.at(C::kGated ? min(column, last) + epilogue.n : min(column + 8, last))};

    ptx::wait_for_previous_launch();

    float sums[2][4] = {};  // Two chains of products.
    for (i64 first = 64 * warp + 8 * quarter; first - 8 * quarter < args.k; first += C::kDepth * kStride) {
        Eight x[2 * C::kDepth] = {}, w[2 * C::kDepth][2] = {};
        const auto load = [&](auto whole) {
            UNROLLED_FOR (int i = 0; i < 2 * C::kDepth; i++) {
                const i64 k = first + i / 2 * kStride + i % 2 * 32;
                if (!whole && k >= args.k) continue;
                UNROLLED_FOR (int half = 0; half < 2; half++) ptx::load_once(w[i][half].words, b[half] + k);
                x[i] = Eight::load(a + k);
            }
        };
        // The branch also keeps the compiler from putting a product, and so a wait, among the loads.
        if (first - 8 * quarter + (C::kDepth - 1) * kStride + 64 <= args.k) {
            load(Flag<true>{});
        } else {
            load(Flag<false>{});
        }
        UNROLLED_FOR (int i = 0; i < 2 * C::kDepth; i++) {
            UNROLLED_FOR (int j = 0; j < 4; j += 2) {
                const u32 fragment[] = {w[i][0].words[j], w[i][1].words[j], w[i][0].words[j + 1],
                                        w[i][1].words[j + 1]};
                ptx::mma<T>(sums[j / 2], fragment, x[i].words[j], x[i].words[j + 1]);
            }
        }
    }
    UNROLLED_FOR (int i = 0; i < 4; i++) partial[warp][i][lane] = sums[0][i] + sums[1][i];
    __syncthreads();

    // Warp i finishes accumulator i, which is row 2 quarter + i % 2 of out and row group + 8 (i / 2) of b.
    if (warp >= kColumns / 4) return;
    const int my_column = column + warp / 2 * 8;
    const auto total = [&](int half) {
        float sum = epilogue.start(my_column, half);
        UNROLLED_FOR (const auto& part : partial) sum += part[warp + 2 * half][lane];
        return sum;
    };
    float sum = total(0), up = C::kGated ? total(1) : 0.f;
    const auto row = epilogue.row({}, 2 * quarter + warp % 2);
    row.template finish<1>(my_column, &sum, &up);
    row.template store<1>(my_column, &sum);
}

}  // namespace cuspear::gemm

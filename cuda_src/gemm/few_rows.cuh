// out = epilogue(a b) for a few rows of a, as in decoding, where the time is that of reading b.
//
// A block makes 8 kQuadColumns sums of each row, and its warps share out K. Both operands go straight to
// registers, from rows of any alignment. Blocks need little shared memory, so they start beside the previous
// launch.
//
// Options: those of epilogue.cuh; T, kTensorCores, kRows, kQuadColumns, kWarps, kBlocksPerSm; kDepth, the
// runs along K that a lane has in flight; kAlignedA and kAlignedB, if that operand's rows start on multiples
// of 16 bytes; kTransposedB, if N is its contiguous axis, and then a quad's columns are one run.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/few_rows_sums.cuh"
#include "gemm/loaded_run.cuh"
#include "ptx/grid.cuh"

namespace cuspear::gemm {

template <class C>
struct FewRowsArgs {
    View<const typename C::T, 4> a, b;  // [outer, inner, as stored]
    Epilogue<C> epilogue;
    Divisor blocks, splits, inner;  // The grid's axes, from the fastest on, but the outer batch axis.
    int k, k_per_split;
};

template <class C>
struct FewRows {
    using T = typename C::T;
    using Sums = Either<C::kTensorCores, TensorCoreSums<T, typename C::Sum, C::kRows, C::kQuadColumns>,
                        Fp32Sums<C::kRows, C::kQuadColumns>>;
    using RunOfA = LoadedRun<T, C::kAlignedA, false>;
    using RunOfB = LoadedRun<T, C::kAlignedB, true>;
    static constexpr int kRun = RunOfA::kLength, kStep = 4 * kRun * C::kDepth;  // Along K, of one warp.
    static constexpr int kSums = 8 * C::kQuadColumns, kColumns = C::kGated ? kSums / 2 : kSums;
    static_assert(!C::kTransposedB || (C::kQuadColumns == kRun && !C::kGated && sizeof(T) > 1));

    // Which of the block's sums a column of this lane's quad makes.
    static INLINE int place(int c) {
        return C::kTransposedB ? ptx::lane() / 4 * kRun + c : ptx::lane() / 4 + 8 * c;
    }

    // The starts of this lane's rows. Those beyond an edge repeat others, and their sums are dropped.
    const T *a[Sums::kMyRows], *b[C::kTransposedB ? 1 : C::kQuadColumns];
    i64 b_stride;
    int columns_left;  // From the quad's first on.
    RunOfA x[C::kDepth][Sums::kMyRows];
    RunOfB w[C::kDepth][C::kQuadColumns];
    Sums sums;

    INLINE FewRows(const FewRowsArgs<C>& args, const Job& job) : b_stride(args.b.stride[2]) {
        const int first = job.tile_column * kColumns, n = args.epilogue.n;
        UNROLLED_FOR (int i = 0; i < Sums::kMyRows; i++)
            a[i] = args.a.at(job.outer, job.inner, min(Sums::my_row(i), args.epilogue.m - 1));
        if constexpr (C::kTransposedB) {
            const int column = first + place(0) < n ? first + place(0) : first;
            b[0] = args.b.at(job.outer, job.inner) + column;
            columns_left = n - column;
        } else {
            UNROLLED_FOR (int c = 0; c < C::kQuadColumns; c++) {
                const int column = min(first + place(c % (kColumns / 8)), n - 1);
                b[c] = args.b.at(job.outer, job.inner, column + 8 * c / kColumns * n);
            }
        }
    }

    // Starts to load a step. This lane's first run is at `k`, and `left` elements of K lie from there on.
    INLINE void load(i64 k, int left) {
        UNROLLED_FOR (int run = 0; run < C::kDepth; run++, k += 4 * kRun, left -= 4 * kRun) {
            UNROLLED_FOR (int c = 0; c < C::kQuadColumns; c++) {
                if constexpr (C::kTransposedB) {
                    w[run][c].load(b[0] + (k + c) * b_stride, shift_of_b(c), c < left ? columns_left : 0);
                } else {
                    w[run][c].load(b[c] + k, shift_of_b(c), left);
                }
            }
            UNROLLED_FOR (int i = 0; i < Sums::kMyRows; i++)
                x[run][i].load(a[i] + k, RunOfA::shift_of(a[i]), left);
        }
    }

    // Adds its products.
    INLINE void multiply(int left) {
        UNROLLED_FOR (int run = 0; run < C::kDepth; run++, left -= 4 * kRun) {
            u32 rows[Sums::kMyRows][4], columns[C::kQuadColumns][4];
            UNROLLED_FOR (int i = 0; i < Sums::kMyRows; i++) x[run][i].get(rows[i], RunOfA::shift_of(a[i]));
            UNROLLED_FOR (int c = 0; c < C::kQuadColumns; c++) w[run][c].get(columns[c], shift_of_b(c));
            if constexpr (C::kTransposedB) transpose(columns);
            UNROLLED_FOR (int j = 0; j < 4; j++) {  // Beyond K, either operand could hold a NaN.
                const u32 inside = RunOfA::mask(j, left);
                UNROLLED_FOR (auto& row : rows) row[j] &= inside;
                UNROLLED_FOR (auto& column : columns) column[j] &= inside;
            }
            sums.add(rows, columns);
        }
    }

    // Runs start at multiples of kRun along K, so this is the same in every step.
    INLINE int shift_of_b(int c) const {
        return RunOfB::shift_of(C::kTransposedB ? b[0] + c * b_stride : b[c]);
    }

    static INLINE void transpose(u32 (&square)[kRun][4]) {
        u32 old[kRun][4];
        memcpy(old, square, sizeof(old));
        UNROLLED_FOR (int c = 0; c < kRun; c++) {
            UNROLLED_FOR (int j = 0; j < 4; j++) {
                if constexpr (kIsHalf<T>) {
                    square[c][j] =
                        __byte_perm(old[2 * j][c / 2], old[2 * j + 1][c / 2], c % 2 ? 0x7632 : 0x5410);
                } else {
                    square[c][j] = old[j][c];
                }
            }
        }
    }
};

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, C::kBlocksPerSm)
    few_rows(const __grid_constant__ FewRowsArgs<C> args) {
    using Block = FewRows<C>;
    using Sum = typename C::Sum;
    __shared__ Sum partial[C::kWarps][C::kRows][Block::kSums + 1];
    const Epilogue<C>& epilogue = args.epilogue;
    Job job = {.outer = int(blockIdx.x)};
    job.tile_column = args.blocks.split_off(job.outer);
    job.split = args.splits.split_off(job.outer);
    job.inner = args.inner.split_off(job.outer);
    Block block(args, job);
    const int warp = ptx::warp(), mine = ptx::lane() % 4 * Block::kRun;
    const i64 first_k = i64(job.split) * args.k_per_split;
    const int length = min(args.k - first_k, i64(args.k_per_split));
    ptx::wait_for_previous_launch();

    const i64 end = first_k + length + mine;
#pragma unroll 1
    for (int left = length - warp * Block::kStep; left > 0; left -= C::kWarps * Block::kStep) {
        // The branch also keeps the compiler from putting a product, and so a wait, among the loads.
        if (left >= Block::kStep) {
            block.load(end - left, Block::kStep);
        } else {
            block.load(end - left, left - mine);
        }
        block.multiply(left - mine);
    }
    block.sums.for_each([&](int row, int c, Sum sum) { partial[warp][row][Block::place(c)] = sum; });
    __syncthreads();

    // Neighbouring threads write neighbouring results. Rows beyond the edge are ignored.
    const bool by_columns = epilogue.out.stride[2] == 1;
#pragma unroll 1
    for (int i = threadIdx.x; i < (by_columns ? C::kRows : epilogue.m) * Block::kColumns;
         i += C::kWarps * kWarpSize) {
        const int row = by_columns ? i % C::kRows : i / Block::kColumns;
        const int place = by_columns ? i / C::kRows : i % Block::kColumns;
        const int column = job.tile_column * Block::kColumns + place;
        const auto total = [&](int half) {
            Sum sum = epilogue.start(column, half);
            UNROLLED_FOR (const auto& part : partial) sum += part[row][place + half * Block::kColumns];
            return sum;
        };
        Sum sum = total(0), up = C::kGated ? total(1) : 0;
        const auto line = epilogue.row(job, row);
        line.template finish<1>(column, &sum, &up);
        line.template store<1>(column, &sum);
    }
}

}  // namespace cuspear::gemm

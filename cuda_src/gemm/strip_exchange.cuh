// A warp's way from tensor-core accumulators to the output, through shared memory.
//
// In the accumulators' layout an access reaches 8 columns of each of 8 rows, which for 16-bit types is half a
// sector. After the exchange, neighbouring lanes hold neighbouring runs of a row.
#pragma once
#include "gemm/epilogue.cuh"
#include "ptx/address.cuh"

namespace cuspear::gemm {

template <class C, int kSums>
struct StripExchange {
    using Sum = typename C::Sum;
    static constexpr int kColumns = Strip<C, kSums>::kColumns, kRun = C::kRun, kRuns = kColumns / kRun;
    static constexpr int kAcross = kRuns < kWarpSize ? kRuns : kWarpSize, kDown = kWarpSize / kAcross;
    static_assert(kDown <= 8);
    alignas(16) Sum values[8][kSums + 8];  // The padding spreads the rows over the banks.

    // The strips lie one below the other, and go through 8 rows at a time. They lack the bias, of which
    // a lane needs only a few columns after the exchange.
    template <int kStrips>
    INLINE void finish_and_store(const Strip<C, kSums> (&strips)[kStrips], const Epilogue<C>& epilogue,
                                 const Job& job, int first_row, int first_column) {
        const int my_row = ptx::lane() / kAcross, my_column = ptx::lane() % kAcross * kRun;
        const int rows = epilogue.m - first_row - my_row;
        auto line = epilogue.row(job, first_row + my_row);
        Sum bias[kRuns / kAcross][kRun][2];  // Of each half, if gated.
        UNROLLED_FOR (int i = 0; i < kRuns / kAcross; i++) {
            UNROLLED_FOR (int j = 0; j < kRun; j++) {
                UNROLLED_FOR (int half = 0; half < kSums / kColumns; half++)
                    bias[i][j][half] =
                        epilogue.start(first_column + my_column + i * kAcross * kRun + j, half);
            }
        }

        UNROLLED_FOR (int top = 0; top < 16 * kStrips; top += 8) {
            __syncwarp();
            UNROLLED_FOR (int at = 0; at < kSums; at += 8) {
                const Sum* pair = strips[top / 16].d + at / 2 + top % 16 / 4;
                store_run<2>(&values[ptx::lane() / 4][at + ptx::lane() % 4 * 2], pair);
            }
            __syncwarp();

            // All of the addend's loads come before the first store, so that they overlap.
            Sum results[8 / kDown][kRuns / kAcross][kRun];
            UNROLLED_FOR (int down = 0; down < 8; down += kDown) {
                line.columns = top + down < rows ? epilogue.n : 0;
                UNROLLED_FOR (int i = 0; i < kRuns / kAcross; i++) {
                    const int column = my_column + i * kAcross * kRun;
                    Sum *sums = results[down / kDown][i], up[kRun];
                    load_run<kRun>(sums, &values[my_row + down][column]);
                    if constexpr (C::kGated) load_run<kRun>(up, &values[my_row + down][kColumns + column]);
                    UNROLLED_FOR (int j = 0; j < kRun && C::kHasBias; j++) {
                        sums[j] += bias[i][j][0];
                        if constexpr (C::kGated) up[j] += bias[i][j][1];
                    }
                    line.template finish<kRun>(first_column + column, sums, up);
                }
                if constexpr (C::kHasAddend)
                    line.addend = ptx::advance(line.addend, kDown * epilogue.addend.stride[2]);
            }
            UNROLLED_FOR (int down = 0; down < 8; down += kDown) {
                line.columns = top + down < rows ? epilogue.n : 0;
                UNROLLED_FOR (int i = 0; i < kRuns / kAcross; i++)
                    line.template store<kRun>(first_column + my_column + i * kAcross * kRun,
                                              results[down / kDown][i]);
                line.out = ptx::advance(line.out, kDown * epilogue.out.stride[2]);
            }
        }
    }
};

}  // namespace cuspear::gemm

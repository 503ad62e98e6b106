// A warp's part of the bias. It is loaded before the products, which hide the wait, and added after them, a
// few columns at a time, which also keeps the compiler from putting all of an activation before the first
// store.
//
// Options: kTileN; those of epilogue.cuh.
#pragma once
#include "gemm/epilogue.cuh"

namespace cuspear::gemm {

// A value for each column, spread over the lanes.
template <class C>
struct ColumnBias {
    static constexpr int kColumns = Strip<C, C::kTileN>::kColumns;
    typename C::Sum mine[ceil_div(C::kTileN, kWarpSize)];

    INLINE ColumnBias(const Epilogue<C>& epilogue, int, int first_column) {
        UNROLLED_FOR (int i = 0; i < C::kTileN; i += kWarpSize) {
            const int sum = i + ptx::lane(), half = C::kGated && sum >= kColumns;
            mine[i / kWarpSize] = epilogue.start(first_column + sum - half * kColumns, half);
        }
    }

    // To the sums of kCount columns of the output, from `begin` on.
    template <int kCount, class Strips>
    INLINE void add(Strips& strips, int begin) const {
        UNROLLED_FOR (int half = 0; half < C::kTileN && C::kHasBias; half += kColumns) {
            UNROLLED_FOR (int i = 0; i < kCount / 4; i++) {
                const int eight = half + begin + i / 2 * 8,
                          owner = eight % kWarpSize + ptx::lane() % 4 * 2 + i % 2;
                const auto bias = __shfl_sync(kWholeWarp, mine[eight / kWarpSize], owner);
                UNROLLED_FOR (auto& strip : strips) {
                    strip.d[eight / 2 + i % 2] += bias;
                    strip.d[eight / 2 + i % 2 + 2] += bias;
                }
            }
        }
    }
};

// A value for each row, as in a product whose operands were swapped. Strips are 64 rows apart.
template <class C, int kStrips>
struct RowBias {
    float mine[kStrips][2];

    INLINE RowBias(const Epilogue<C>& epilogue, int first_row, int) {
        UNROLLED_FOR (int i = 0; i < 2 * kStrips; i++) {
            const int row = first_row + i / 2 * 64 + i % 2 * 8 + ptx::lane() / 4;
            mine[i / 2][i % 2] = convert<float>(*epilogue.bias.at(min(row, epilogue.m - 1)));
        }
    }

    template <int kCount, class Strips>
    INLINE void add(Strips& strips, int begin) const {
        UNROLLED_FOR (int strip = 0; strip < kStrips; strip++) {
            UNROLLED_FOR (int i = 0; i < kCount / 2; i++)
                strips[strip].d[begin / 2 + i] += mine[strip][i / 2 % 2];
        }
    }
};

}  // namespace cuspear::gemm

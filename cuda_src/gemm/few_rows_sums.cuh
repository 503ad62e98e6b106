// A warp's sums in the product of few rows. Each quad of lanes has kColumns columns of its own, and its four
// lanes hold different runs of K, of 16 bytes: any order of K will do if both operands agree on it.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"

namespace cuspear::gemm {

// The columns are mma.sync's A operand, and quad g gives it rows g, g + 8 and so on.
template <class T, class Sum, int kRows, int kColumns>
struct TensorCoreSums {
    static constexpr int kMyRows = kRows / 8;
    static constexpr int kChains = kColumns * kMyRows == 2 ? 2 : 1;  // At least two products are independent.
    Sum d[kChains][kMyRows][2 * kColumns] = {};

    static INLINE int my_row(int i) { return ptx::lane() / 4 + 8 * i; }

    INLINE void add(const u32 (&rows)[kMyRows][4], const u32 (&columns)[kColumns][4]) {
        UNROLLED_FOR (int j = 0; j < 4; j += 2) {
            UNROLLED_FOR (int c = 0; c < kColumns; c += 2) {
                const u32 fragment[] = {operand(columns[c][j]), operand(columns[c + 1][j]),
                                        operand(columns[c][j + 1]), operand(columns[c + 1][j + 1])};
                UNROLLED_FOR (int i = 0; i < kMyRows; i++) {
                    ptx::mma<T>(d[j / 2 % kChains][i] + 2 * c, fragment, operand(rows[i][j]),
                                operand(rows[i][j + 1]));
                }
            }
        }
    }

    // Calls visit(row, column of the quad, sum) in one of the quad's lanes.
    template <class Visit>
    INLINE void for_each(Visit visit) const {
        UNROLLED_FOR (int i = 0; i < kMyRows; i++) {
            UNROLLED_FOR (int j = 0; j < 2 * kColumns; j++) {
                const Sum sum = kChains == 1 ? d[0][i][j] : d[0][i][j] + d[kChains - 1][i][j];
                visit(8 * i + ptx::lane() % 4 * 2 + j % 2, j / 2, sum);
            }
        }
    }

  private:
    static INLINE u32 operand(u32 word) { return kSame<T, float> ? ptx::round_to_tf32(word) : word; }
};

// In true float32, every lane takes every row.
template <int kRows, int kColumns>
struct Fp32Sums {
    static constexpr int kMyRows = kRows;
    float d[kRows][kColumns] = {};

    static INLINE int my_row(int i) { return i; }

    INLINE void add(const u32 (&rows)[kRows][4], const u32 (&columns)[kColumns][4]) {
        UNROLLED_FOR (int i = 0; i < kRows; i++) {
            UNROLLED_FOR (int j = 0; j < 4; j++) {
                UNROLLED_FOR (int c = 0; c < kColumns; c++)
                    d[i][c] = fmaf(__uint_as_float(rows[i][j]), __uint_as_float(columns[c][j]), d[i][c]);
            }
        }
    }

    template <class Visit>
    INLINE void for_each(Visit visit) const {
        UNROLLED_FOR (int i = 0; i < kRows * kColumns; i++) {
            float sum = d[i / kColumns][i % kColumns];
            UNROLLED_FOR (int lanes = 1; lanes < 4; lanes *= 2)
                sum += __shfl_xor_sync(kWholeWarp, sum, lanes);
            if (ptx::lane() % 4 == i % 4) visit(i / kColumns, i % kColumns, sum);
        }
    }
};

}  // namespace cuspear::gemm

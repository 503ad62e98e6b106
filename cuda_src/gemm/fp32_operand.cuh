// An operand of the float32 product: a step of it in shared memory, and a thread's share of the copies.
#pragma once
#include "common/pack.cuh"
#include "ptx/address.cuh"
#include "ptx/async_copy.cuh"

namespace cuspear::gemm {

constexpr int kFp32StepK = 16;

// kTransposed: M or N is the contiguous axis in global memory. kPacked: if so, that axis comes in whole,
// aligned runs of 4; if not, the stride along K is 1. The extent is made of kHalves ranges of rows.
template <int kExtent, int kHalves, int kThreads, bool kTransposed, bool kPacked>
struct Fp32Operand {
    // The padding spreads the rows over the banks, for copies that transpose.
    alignas(16) float values[kFp32StepK][kExtent + (kTransposed ? 0 : 4)];

    // Runs of 4 values, evenly spread over the extent.
    template <int N>
    INLINE void load(float (&fragment)[N], int k, int first) const {
        UNROLLED_FOR (int i = 0; i < N; i += 4)
            load_run<4>(fragment + i, &values[k][first + kExtent / N * i]);
    }

    static constexpr int kHalf = kExtent / kHalves;

    // The copiers take rows from `first` on, of the `extent` in each half of `matrix`. A step is copied in
    // kParts parts, with zeros from `end_k` on. Neighbouring threads read along the contiguous axis.
    // Rows beyond the edge repeat others, and their sums are dropped.

    // A part is one row for each thread.
    struct RowCopier {
        static constexpr int kAcross = 8, kDown = kThreads / kAcross, kParts = kExtent / kDown;
        static_assert(kHalf % kDown == 0);
        const float* rows[kParts];
        i64 stride;  // Along K.

        INLINE RowCopier(const float* matrix, const i64 (&strides)[4], int first, int extent)
            : stride(kPacked ? 1 : strides[3]) {
            UNROLLED_FOR (int i = 0; i < kExtent; i += kDown) {
                const int row =
                    min(first + int(threadIdx.x / kAcross) + i % kHalf, extent - 1) + i / kHalf * extent;
                rows[i / kDown] =
                    ptx::computed_now(matrix + row * strides[2] + threadIdx.x % kAcross * stride);
            }
        }

        INLINE void copy(Fp32Operand& operand, int part, int first_k, int end_k) const {
            const int my_k = threadIdx.x % kAcross;
            const u32 target = operand.base() + offset(my_k, threadIdx.x / kAcross);
            const float* source = ptx::advance(rows[part], first_k * stride);
            UNROLLED_FOR (int k = 0; k < kFp32StepK; k += kAcross) {
                ptx::copy_async_or_zero<4>(target + offset(k, part * kDown), source + k * stride,
                                           my_k < end_k - first_k - k);
            }
        }
    };

    // A thread keeps to a few runs of rows, and a part is up to four copies.
    struct TransposedCopier {
        static constexpr int kWidth = kPacked && kExtent * kFp32StepK >= 4 * kThreads ? 4 : 1;
        static constexpr int kRuns = ceil_div(kExtent / kWidth, kWarpSize);  // Of one thread.
        static constexpr int kAcross = kExtent / kWidth / kRuns, kDown = kThreads / kAcross;
        static constexpr int kParts = ceil_div(kFp32StepK * kRuns, 4 * kDown), kPartK = kFp32StepK / kParts;
        static_assert(kPartK % kDown == 0);
        const float* runs[kRuns];
        i64 stride;  // Along K.

        static INLINE int my_k() { return threadIdx.x / kAcross; }
        static INLINE int my_row() { return threadIdx.x % kAcross * kWidth; }

        INLINE TransposedCopier(const float* matrix, const i64 (&strides)[4], int first, int extent)
            : stride(strides[3]) {
            UNROLLED_FOR (int i = 0; i < kRuns; i++) {
                const int place = my_row() + i * kAcross * kWidth;
                int row = first + place % kHalf;
                // A copy is slow if many of its lanes read one address, so these go back to the start.
                if (row >= extent) row = min(row - extent, extent - kWidth);
                row += place / kHalf * extent;
                runs[i] = ptx::computed_now(matrix + my_k() * stride + row);
            }
        }

        // Parts and steps must come in order.
        INLINE void copy(Fp32Operand& operand, int part, int first_k, int end_k) {
            const u32 target = operand.base() + offset(my_k(), my_row());
            UNROLLED_FOR (int k = part * kPartK; k < (part + 1) * kPartK; k += kDown) {
                UNROLLED_FOR (int i = 0; i < kRuns; i++) {
                    ptx::copy_async_or_zero<4 * kWidth>(target + offset(k, i * kAcross * kWidth), runs[i],
                                                        k < end_k - first_k - my_k());
                    runs[i] = ptx::advance(runs[i], kDown * stride);
                }
            }
        }
    };

    using Copier = Either<kTransposed, TransposedCopier, RowCopier>;

  private:
    INLINE u32 base() const { return ptx::shared_address(values); }
    static INLINE u32 offset(int k, int row) { return k * sizeof(values[0]) + row * sizeof(float); }
};

}  // namespace cuspear::gemm

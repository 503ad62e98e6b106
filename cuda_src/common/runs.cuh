// A thread's share of a row: kRuns runs of kWidth neighbours, which lie apart so that a warp's are
// contiguous. Several runs keep enough bytes in flight where alignment makes each one short. See
// kernels/runs.py.
#pragma once
#include "common/divisor.cuh"

namespace cuspear {

struct RowShare {
    int length;
    int threads;  // Of a row.
};

template <int kRuns, int kWidth>
struct Runs {
    u64 row;
    int first, spacing, length;

    // The threads of a one-dimensional grid take the rows in order.
    INLINE explicit Runs(RowShare share)
        : row(u64(blockIdx.x) * blockDim.x + threadIdx.x),
          spacing(share.threads * kWidth),
          length(share.length) {
        first = split_off(row, share.threads) * kWidth;
    }

    // Calls visit(run, column).
    template <class Visit>
    INLINE void for_each(Visit visit) const {
        UNROLLED_FOR (int run = 0; run < kRuns; run++) {
            if (first + run * spacing < length) visit(run, first + run * spacing);
        }
    }
};

}  // namespace cuspear

// Writing a row of a row-major array, which kRowThreads neighbouring threads share in packs of kWidth.
//
// Where a row's threads cover only a few bytes at once, a warp's store would write a part of many sectors,
// and L2 takes as long for a part as for a whole. So with kStaged the warp's rows, which are neighbours,
// meet in shared memory and leave together. The array must then start on a 16-byte boundary.
//
// Options: T; kWidth; kPacks, of a thread; kRowThreads, and kThreads in a block; kStaged.
#pragma once
#include "common/pack.cuh"
#include "ptx/warp.cuh"

namespace cuspear {

template <class C>
struct RowWriter {
    using T = typename C::T;
    static constexpr int kWarpRows = ceil_div(kWarpSize, C::kRowThreads);
    T* row;
    T* warp_rows;
    int length;  // Of the warp's rows together.

    // For row `index` of `count`. It may be past the last, and must then store nothing.
    INLINE RowWriter(T* array, int index, int count, int columns) {
        const int within = C::kStaged ? ptx::lane() / C::kRowThreads : 0;
        warp_rows = array + i64(index - within) * columns;
        row = C::kStaged ? stage() + within * columns : warp_rows;
        length = C::kStaged ? clamp(count - (index - within), 0, kWarpRows) * columns : 0;
    }

    INLINE void store(int column, const float (&values)[C::kWidth]) const {
        store_run<C::kWidth>(row + column, values);
    }

    // By the whole warp, after its stores.
    INLINE void finish() const {
        if constexpr (C::kStaged) {
            constexpr int kRun =
                kWarpRows * C::kWidth * sizeof(T) < 16 ? kWarpRows * C::kWidth : 16 / sizeof(T);
            __syncwarp();
            UNROLLED_FOR (int first = 0; first < kCapacity; first += kWarpSize * kRun) {
                const int i = first + ptx::lane() * kRun;
                if (i + kRun <= length) Pack<T, kRun>::load(stage() + i).store(warp_rows + i);
            }
            const int last = length - 1 - ptx::lane();
            if (ptx::lane() < u32(length) % kRun) warp_rows[last] = stage()[last];
            __syncwarp();
        }
    }

  private:
    static constexpr int kCapacity = C::kStaged ? kWarpSize * C::kPacks * C::kWidth : 1;

    static INLINE T* stage() {
        alignas(16) __shared__ T stages[C::kThreads / kWarpSize][kCapacity];
        return stages[threadIdx.x / kWarpSize];
    }
};

}  // namespace cuspear

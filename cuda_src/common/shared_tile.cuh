// A matrix in shared memory, in the swizzled layout that TMA, wgmma and ldmatrix all use without conflicts.
#pragma once
#include "ptx/address.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"

namespace cuspear {

// The block's dynamic shared memory, as a struct.
template <class Layout, int kBytesGiven>
INLINE Layout& dynamic_shared() {
    static_assert(sizeof(Layout) <= kBytesGiven);
    extern __shared__ __align__(1024) u8 pool[];
    return *reinterpret_cast<Layout*>(pool);
}

constexpr int widest_swizzle(int row_bytes) {
    return row_bytes % 128 == 0 ? 128 : row_bytes % 64 == 0 ? 64 : 32;
}

// kRows x kColumns, cut into panels of kRows x kWidth bytes; a panel is one TMA box. Within a panel, a row's
// 16-byte chunks are permuted by the row's number.
template <class T, int kRows, int kColumns, int kWidth = widest_swizzle(kColumns * sizeof(T))>
struct alignas(8 * kWidth) SharedTile {
    static constexpr int kPanelColumns = kWidth / sizeof(T), kPanels = kColumns / kPanelColumns;
    static constexpr int kChunk = 16 / sizeof(T);  // Columns.
    static constexpr int kSlice = 32 / sizeof(T);  // The K of one tensor-core instruction.
    static_assert(kRows % 8 == 0 && kColumns % kPanelColumns == 0);
    u8 bytes[kPanels * kRows * kWidth];

    // Where a TMA box goes whose first row, a multiple of 8, is `row`.
    INLINE u32 box(int panel, int row = 0) const { return base() + unswizzled(row, panel * kPanelColumns); }

    static INLINE u32 offset(u32 row, u32 column) {
        const u32 permutation = row * kWidth / 128 % (kWidth / 16) * 16;
        return unswizzled(row, column) ^ permutation;
    }
    INLINE u32 address(int row, int column) const { return base() + offset(row, column); }
    INLINE T* at(int row, int column) { return reinterpret_cast<T*>(bytes + offset(row, column)); }

    // The wgmma operand that starts at `mn` on its M or N axis and holds K slice number `slice`.
    // K runs along the columns, or along the rows if kTransposed.
    template <bool kTransposed>
    INLINE u64 descriptor(int mn, int slice) const {
        constexpr u32 kToNextPanel = kRows * kWidth / 16, kToNextEightRows = 8 * kWidth / 16;
        constexpr u32 kSwizzleCode = kWidth == 128 ? 1 : kWidth == 64 ? 2 : 3;
        const u32 start = kTransposed ? unswizzled(slice * kSlice, mn) : unswizzled(mn, slice * kSlice);
        const u32 low = ((base() & 0x3ffff) >> 4) + (start >> 4) + (kToNextPanel << 16);
        return low | u64(kToNextEightRows | kSwizzleCode << 30) << 32;
    }

    // The mma operands for 16 rows of A, or 16 columns of B (two products: b[0..1] and b[2..3]), likewise.
    template <bool kTransposed>
    INLINE void load_a(u32 (&a)[4], int m, int slice) const {
        load_fragment<kTransposed>(a, m + ptx::lane() / 8 % 2 * 8, slice, ptx::lane() / 16);
    }
    template <bool kTransposed>
    INLINE void load_b(u32 (&b)[4], int n, int slice) const {
        load_fragment<kTransposed>(b, n + ptx::lane() / 16 * 8, slice, ptx::lane() / 8 % 2);
    }

    // kThreads neighbours start to copy rows [kFirstRow, kFirstRow + kCount) from `source`, whose rows are
    // 16-byte aligned. What lies beyond its `rows` x `columns` becomes zero. kWhole promises that nothing
    // does, which saves several instructions a copy.
    template <int kThreads, bool kWhole = false, int kFirstRow = 0, int kCount = kRows>
    INLINE void copy_async(const T* source, i64 row_stride, int rows, int columns) {
        constexpr int kAcross = kWidth / 16, kDown = kThreads / kAcross;
        const int row = threadIdx.x % kThreads / kAcross, column = threadIdx.x % kAcross * kChunk;
        source += row * row_stride + column;
        UNROLLED_FOR (int down = 0; down < kCount; down += kDown) {
            if (kCount % kDown && row + down >= kCount) break;
            UNROLLED_FOR (int across = 0; across < kColumns; across += kPanelColumns) {
                const u32 target =
                    address(row + down % 8, column) + unswizzled(kFirstRow + down / 8 * 8, across);
                if constexpr (kWhole) {
                    ptx::copy_async(target, source + across);
                } else {
                    const int valid = row + down < rows ? clamp(columns - column - across, 0, kChunk) : 0;
                    ptx::copy_async<16>(target, source + across, valid * sizeof(T));
                }
            }
            source = ptx::advance(source, kDown * row_stride);
        }
    }

    // By one warp. The swizzle stays within rows, so it plays no part.
    INLINE void clear_rows_from(int first) {
        UNROLLED_FOR (int panel = 0; panel < kPanels; panel++) {
            uint4* chunks = reinterpret_cast<uint4*>(bytes + panel * kRows * kWidth);
            for (int i = first * kWidth / 16 + ptx::lane(); i < kRows * kWidth / 16; i += kWarpSize)
                chunks[i] = {};
        }
    }

  private:
    INLINE u32 base() const { return ptx::shared_address(bytes); }
    static INLINE u32 unswizzled(u32 row, u32 column) {
        return (column / kPanelColumns * kRows + row) * kWidth + column % kPanelColumns * sizeof(T);
    }
    // This lane's 8 x 8 matrix starts at `mn`, in half `half` of the slice.
    template <bool kTransposed>
    INLINE void load_fragment(u32 (&fragment)[4], int mn, int slice, int half) const {
        const int k = slice * kSlice + half * kChunk, row = ptx::lane() % 8;
        ptx::load_matrices<kTransposed>(fragment, kTransposed ? address(k + row, mn) : address(mn + row, k));
    }
};

}  // namespace cuspear

// An operand of the mma.sync product: a step of it in shared memory, and a thread's share of the copies.
#pragma once
#include "common/shared_tile.cuh"

namespace cuspear::gemm {

// kTransposed: M or N, and not K, is the contiguous axis. The extent is made of kHalves ranges of rows.
// kSplitsSectors: every other row starts in the middle of a 32-byte sector.
template <class T, int kExtent, int kHalves, int kThreads, bool kTransposed, bool kSplitsSectors>
struct PortableOperand {
    static constexpr int kStepBytes = 128, kK = kStepBytes / sizeof(T), kHalf = kExtent / kHalves;
    using Tile = SharedTile<T, kTransposed ? kK : kExtent, kTransposed ? kExtent : kK>;
    static_assert(!kTransposed || (sizeof(T) > 1 && kHalves == 1));
    Tile tile;

    // This lane's 8 x 8 matrix starts at `mn + further` on the M or N axis, in half `half` of the slice. Rows
    // that are 16 apart share their swizzle, which saves the registers of three addresses in four.
    INLINE void load(u32 (&fragment)[4], int mn, int further, int slice, int half) const {
        const int line = ptx::lane() % 8, first_k = slice * Tile::kSlice, k = half * Tile::kChunk;
        const u32 address = kTransposed ? tile.address(k + line, mn + further) + Tile::offset(first_k, 0)
                                        : tile.address(mn + line, first_k + k) + Tile::offset(further, 0);
        ptx::load_matrices<kTransposed>(fragment, address);
    }

    // ldmatrix cannot transpose tf32, so 16 columns of B are gathered by words. `first` starts a panel.
    INLINE void gather_b(u32 (&fragment)[4], int first, int further, int slice) const {
        const int lane = ptx::lane(), in_panel = further % Tile::kPanelColumns;
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            // Four rows on, the swizzle exchanges the halves of a row.
            const int k = slice * Tile::kSlice + i % 2 * 4, column = (in_panel + i / 2 * 8) ^ i % 2 * 16;
            const u32 offset = Tile::offset(lane % 4, first + column + lane / 4) +
                               Tile::offset(k, further - in_panel + i % 2 * 16);
            fragment[i] = *reinterpret_cast<const u32*>(tile.bytes + offset);
        }
    }

    // The part of a matrix that a job reads: from row `first` of `extent`, in each half.
    struct Source {
        const T* matrix;
        i64 stride;
        int first, extent;
    };

    // Starts to copy the step from `k` on, with zeros beyond the edges.
    INLINE void copy_clipped(const Source& source, int k, int k_end) {
        const auto [matrix, stride, first, extent] = source;
        if constexpr (kTransposed) {
            tile.template copy_async<kThreads>(matrix + k * stride + first, stride, k_end - k,
                                               extent - first);
        } else {
            const T* rows = matrix + first * stride + k;
            tile.template copy_async<kThreads, false, 0, kHalf>(rows, stride, extent - first, k_end - k);
            if constexpr (kHalves == 2) {
                tile.template copy_async<kThreads, false, kHalf, kHalf>(rows + extent * stride, stride,
                                                                        extent - first, k_end - k);
            }
        }
    }

    // Copies whole steps in order, in rounds, with next to no arithmetic. None may be the matrix's last: a
    // transposed one is read up to the next multiple of 16 bytes, which then lies before a later row's end.
    // What that brings from beyond the edge of M or N only reaches sums that are dropped.
    class Copier {
        static constexpr int kAcross = Tile::kPanelColumns / Tile::kChunk, kDown = kThreads / kAcross;
        static constexpr int kPasses = (kTransposed ? kK : kExtent) / kDown;
        static_assert(kDown % 8 == 0 && (kTransposed ? kK : kHalf) % kDown == 0);

        // If K is contiguous there is a pointer for each pass, and a round's steps are constant offsets.
        const T* pointers[kTransposed ? 1 : kPasses];
        i64 stride;
        u32 inside = 0;  // A bit for each pass, or if transposed each panel, that lies before the edge.

        static INLINE int my_row() { return threadIdx.x / kAcross; }
        static INLINE int my_column() { return threadIdx.x % kAcross * Tile::kChunk; }

        // Past L1, the chunks of a row that splits sectors are asked of L2 one by one.
        static INLINE void copy_chunk(u32 target, const T* source, u32 wanted) {
            if constexpr (kSplitsSectors) {
                ptx::copy_async_cached_or_zero(target, source, wanted);
            } else {
                ptx::copy_async_or_zero<16>(target, source, wanted);
            }
        }

      public:
        INLINE Copier(const Source& source, int k) : stride(source.stride) {
            const int left = source.extent - source.first;
            if constexpr (kTransposed) {
                pointers[0] = source.matrix + (k + my_row()) * stride + source.first + my_column();
                UNROLLED_FOR (int panel = 0; panel < Tile::kPanels; panel++)
                    inside |= u32(my_column() + panel * Tile::kPanelColumns < left) << panel;
            } else {
                UNROLLED_FOR (int pass = 0; pass < kPasses; pass++) {
                    const int row = my_row() + pass * kDown % kHalf;
                    const i64 first = source.first + i64(pass * kDown / kHalf) * source.extent;
                    pointers[pass] =
                        ptx::computed_now(source.matrix + (first + row) * stride + k + my_column());
                    inside |= u32(row < left) << pass;
                }
            }
        }

        // Starts to copy step `step` of the round, or zeros if there is no such step.
        INLINE void copy(PortableOperand& operand, int step, bool exists) {
            const u32 target = operand.tile.address(my_row(), my_column()), wanted = exists ? inside : 0;
            UNROLLED_FOR (int pass = 0; pass < kPasses; pass++) {
                if constexpr (kTransposed) {
                    UNROLLED_FOR (int panel = 0; panel < Tile::kPanels; panel++) {
                        const int column = panel * Tile::kPanelColumns;
                        copy_chunk(target + Tile::offset(pass * kDown, column), pointers[0] + column,
                                   wanted & 1 << panel);
                    }
                    pointers[0] = ptx::advance(pointers[0], kDown * stride);
                } else {
                    copy_chunk(target + Tile::offset(pass * kDown, 0), pointers[pass] + step * kK,
                               wanted & 1 << pass);
                }
            }
        }

        INLINE void end_round(int steps) {
            if constexpr (!kTransposed) {
                UNROLLED_FOR (auto& pointer : pointers) ptx::advance_in_place(pointer, steps * kStepBytes);
            }
        }
    };
};

}  // namespace cuspear::gemm

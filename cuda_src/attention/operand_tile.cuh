// Rows of q, k or v in shared memory, for the kernels that load them with cp.async.
//
// Options: kCopyBytes, which is 16, 8 or 4. The rows in global memory are aligned to it.
#pragma once
#include "attention/problem.cuh"
#include "common/shared_tile.cuh"

namespace cuspear::attention {

template <class C, int kRows, int kPanel = C::kDim == 32 ? 32 : 128 / sizeof(typename C::T)>
using OperandTile = SharedTile<typename C::T, kRows, ceil_div(C::kDim, kPanel) * kPanel>;

// Of a row of `dim` channels, or zeros beyond them.
template <class C, class Tile>
INLINE void copy_piece(Tile& tile, int row, int channel, const typename C::T* source, int dim) {
    ptx::copy_async<C::kCopyBytes>(tile.address(row, channel), source + channel,
                                   clamp((dim - channel) * int(sizeof(*source)), 0, C::kCopyBytes));
}

// kThreads neighbours start to copy the job's queries. The tile's rows from `rows` on are left as they are.
template <int kThreads, class C, class Tile>
INLINE void load_queries(Tile& tile, const View<const typename C::T, 4>& q, const Problem<C>& problem,
                         const Job& job, int rows = C::kRows) {
    constexpr int kPiece = C::kCopyBytes / sizeof(typename C::T), kPieces = C::kDim / kPiece;
    for (int i = threadIdx.x; i < rows * kPieces; i += kThreads) {
        const Query query = problem.query(job, i / kPieces);
        copy_piece<C>(tile, i / kPieces, i % kPieces * kPiece, q.at(query.batch, query.head, query.token),
                      problem.dim);
    }
}

// Whether a tile of which `keys` exist needs no zeros.
template <class C>
INLINE bool is_whole(int keys, int dim) {
    using Tile = OperandTile<C, C::kKeys>;
    return C::kCopyBytes == 16 && keys >= C::kKeys && dim == Tile::kPanels * Tile::kPanelColumns;
}

// The same for a tile of k or v. Rows beyond `keys` become zeros.
template <int kThreads, class C, bool kWhole, class Tile>
INLINE void load_keys(Tile& tile, const typename C::T* source, i64 stride, int keys, int dim) {
    if constexpr (C::kCopyBytes == 16) {
        tile.template copy_async<kThreads, kWhole>(source, stride, keys, dim);
    } else {
        constexpr int kPiece = C::kCopyBytes / sizeof(*source), kAcross = Tile::kPanelColumns / kPiece;
#pragma unroll 4
        for (int row = threadIdx.x % kThreads / kAcross; row < C::kKeys; row += kThreads / kAcross) {
            UNROLLED_FOR (int first = 0; first < C::kDim; first += Tile::kPanelColumns)
                copy_piece<C>(tile, row, first + threadIdx.x % kAcross * kPiece, source + row * stride,
                              row < keys ? dim : 0);
        }
    }
}

}  // namespace cuspear::attention

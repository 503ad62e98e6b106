// Rows of q, k or v in shared memory, for the kernels that load them with cp.async.
#pragma once
#include "attention/problem.cuh"
#include "common/shared_tile.cuh"

namespace cuspear::attention {

template <class C, int kRows, int kPanel = C::kDim == 32 ? 32 : 128 / sizeof(typename C::T)>
using OperandTile = SharedTile<typename C::T, kRows, ceil_div(C::kDim, kPanel) * kPanel>;

// The block's kThreads start to copy the job's queries.
template <int kThreads, class C, class Tile>
INLINE void load_queries(Tile& tile, const View<const typename C::T, 4>& q, const Problem<C>& problem,
                         const Job& job) {
    constexpr int kChunk = Tile::kChunk, kChunks = C::kDim / kChunk;
    for (int i = threadIdx.x; i < C::kRows * kChunks; i += kThreads) {
        const int row = i / kChunks, channel = i % kChunks * kChunk;
        const Query query = problem.query(job, row);
        ptx::copy_async<16>(tile.address(row, channel), q.at(query.batch, query.head, query.token) + channel,
                            clamp(problem.dim - channel, 0, kChunk) * sizeof(typename C::T));
    }
}

}  // namespace cuspear::attention

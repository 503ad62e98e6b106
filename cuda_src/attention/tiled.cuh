// Attention in one launch, with no stored scores: the second rung of the ladder.
//
// A thread block keeps a tile of 32 queries in shared memory and walks over the keys, 32 at a time. For each
// query it holds the largest score so far, m, the sum l of exp(score - m), and the sum o of exp(score - m) v.
// When m rises to m', both sums shrink by exp(m - m'). In the end the output is o / l. That is the online
// softmax; the flash kernels add tensor cores and asynchronous loads to it.
//
// A warp owns a few queries. Its lanes stand for keys while it scores them, and for columns while it sums v.
//
// Options: T; kDim, the head dim rounded up to whole warps; kThreads.
#pragma once
#include "attention/plain_problem.cuh"
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention {

template <class C>
struct PlainTile {
    static constexpr int kRows = kWarpSize;
    float values[kRows][C::kDim + 1];  // An odd pitch puts a column's rows in different banks.

    // The tokens from `first` of one head, with zeros beyond `tokens` and `dim`.
    INLINE void load(View<const typename C::T, 4> x, int batch, int head, int first, int tokens, int dim) {
        for (int i = threadIdx.x; i < kRows * C::kDim; i += C::kThreads) {
            const int row = i / C::kDim, d = i % C::kDim;
            const bool exists = first + row < tokens && d < dim;
            values[row][d] = exists ? convert<float>(*x.at(batch, head, first + row, d)) : 0.f;
        }
    }
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) tiled(const __grid_constant__ PlainProblem<typename C::T> p) {
    constexpr int kTile = PlainTile<C>::kRows, kOwn = kTile * kWarpSize / C::kThreads;
    constexpr int kColumns = C::kDim / kWarpSize;
    const float kMinusInfinity = __int_as_float(0xff800000);
    extern __shared__ float tiles[];
    auto& [q, k, v] = *reinterpret_cast<PlainTile<C>(*)[3]>(tiles);

    u64 index = blockIdx.x;
    const int first_query = split_off(index, ceil_div(p.queries, kTile)) * kTile;
    const int head = split_off(index, p.heads), batch = index;
    const int lane = threadIdx.x % kWarpSize, first_own = threadIdx.x / kWarpSize * kOwn;
    ptx::wait_for_previous_launch();
    q.load(p.q, batch, head, first_query, p.queries, p.dim);

    float m[kOwn], l[kOwn] = {}, o[kOwn][kColumns] = {};
    UNROLLED_FOR (float& peak : m) peak = kMinusInfinity;
    for (int first_key = 0; first_key < p.key_end(first_query + kTile - 1); first_key += kTile) {
        k.load(p.k, batch, head / p.group, first_key, p.keys, p.dim);
        v.load(p.v, batch, head / p.group, first_key, p.keys, p.dim);
        __syncthreads();

        float dot[kOwn] = {}, weight[kOwn];
        for (int d = 0; d < C::kDim; d++)
            UNROLLED_FOR (int i = 0; i < kOwn; i++) dot[i] += q.values[first_own + i][d] * k.values[lane][d];

        UNROLLED_FOR (int i = 0; i < kOwn; i++) {
            const bool is_seen = first_key + lane < p.key_end(first_query + first_own + i);
            const float score = is_seen ? __fmul_rn(p.scale, dot[i]) : kMinusInfinity;
            float peak = fmaxf(m[i], score);
            UNROLLED_FOR (int step = 1; step < kWarpSize; step *= 2)
                peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, step));
            const float shrink = peak == m[i] ? 1.f : __expf(m[i] - peak);
            weight[i] = is_seen ? __expf(score - peak) : 0.f;
            m[i] = peak;
            l[i] *= shrink;
            UNROLLED_FOR (float& sum : o[i]) sum *= shrink;
        }

        for (int key = 0; key < kTile; key++)
            UNROLLED_FOR (int i = 0; i < kOwn; i++) {
                const float w = __shfl_sync(kWholeWarp, weight[i], key);
                l[i] += w;
                UNROLLED_FOR (int c = 0; c < kColumns; c++)
                    o[i][c] += w * v.values[key][c * kWarpSize + lane];
            }
        __syncthreads();  // Before the next keys overwrite these.
    }

    UNROLLED_FOR (int i = 0; i < kOwn; i++)
        UNROLLED_FOR (int c = 0; c < kColumns; c++) {
            const int query = first_query + first_own + i, d = c * kWarpSize + lane;
            if (query < p.queries && d < p.dim)
                *p.out.at(batch, head, query, d) = convert<typename C::T>(l[i] == 0.f ? 0.f : o[i][c] / l[i]);
        }
}

}  // namespace cuspear::attention

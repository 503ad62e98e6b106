// Each query's Statistics, and zeros for the sums of dq if there are any. A warp for each strip of queries.
//
// The forward pass's log-sum-exp gives the weights unless it is so large that its rounding would show: beside
// 1e10, log 2 is lost. A block that has such a query finds the peaks and totals of its scores again.
//
// Options: those of sweep.cuh, on the query side; kSharedBytes.
#pragma once
#include "attention/backward/query_sums.cuh"
#include "attention/backward/sweep.cuh"
#include "common/group_sum.cuh"

namespace cuspear::attention::backward {

constexpr float kLargestHalfLse = 256.f;  // For 16-bit types. With float, the rounding always shows.

template <class C>
struct PrepareArgs {
    SweepArgs<C> sweep;
    View<const typename C::T, 4> out;
    View<const float, 3> lse;
    QuerySums sums;  // Optional.
};

// The dot product of two aligned rows, by a quad.
template <int kDim, class T>
INLINE float quad_dot(const T* a, const T* b, int dim) {
    constexpr int kChunk = 16 / sizeof(T), kChunks = ceil_div(kDim, 4 * kChunk),
                  kBatch = kChunks % 4 ? kChunks : 4;
    using Chunk = Pack<T, kChunk>;
    const int quarter = ptx::lane() % 4, whole = dim / kChunk * kChunk;
    float sum = 0.f;
    UNROLLED_FOR (int first = 0; first < kChunks; first += kBatch) {
        Chunk x[kBatch] = {}, y[kBatch] = {};
        UNROLLED_FOR (int i = 0; i < kBatch; i++) {
            const int at = (4 * (first + i) + quarter) * kChunk;
            if (at < whole) x[i] = Chunk::load(a + at), y[i] = Chunk::load(b + at);
        }
        UNROLLED_FOR (int i = 0; i < kBatch * kChunk; i++)
            sum = fmaf(x[i / kChunk][i % kChunk], y[i / kChunk][i % kChunk], sum);
    }
#pragma unroll 1
    for (int at = whole + quarter; at < dim; at += 4)
        sum = fmaf(convert<float>(a[at]), convert<float>(b[at]), sum);
    return lane_sum<4>(sum);
}

template <class Block>
INLINE void find_peaks(Statistics (&queries)[2], const Block& block) {
    Softmax<true, 0> softmax;
    block.for_each_step([&](const typename Block::Step& step) {
        typename Block::Scores s = {};
        block.find_scores(s, step);
        softmax.update(s[0], {0.f, 0.f}, block.args.rate);
    });
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        const float total = softmax.total(r);
        queries[r].peak = total == 0.f ? 0.f : softmax.peak[r];
        queries[r].offset = total == 0.f ? -kInfinity : -log2f(total);
    }
}

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize) prepare(const __grid_constant__ PrepareArgs<C> args) {
    using Block = Sweep<C, 1>;
    static_assert(Block::kStrips == 1 && !C::kIsKeySide);
    ptx::wait_for_previous_launch();
    const Job job = args.sweep.job();
    if (!job.exists()) return;
    const Block block = {args.sweep, dynamic_shared<typename Block::Shared, C::kSharedBytes>(), job};

    if (args.sums.strips && block.first_row(0) < job.rows) {
        float4* sums =
            args.sums.template strip<C::kDim>(args.sums.number(job, job.head, block.first_row(0))) +
            ptx::lane();
        UNROLLED_FOR (int i = 0; i < Block::kChannels / 8; i++) sums[i * kWarpSize] = {};
    }

    Statistics queries[2] = {};
    bool needs_peaks = !kIsHalf<typename C::T>;
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        const int token = job.offset + block.row(0, r);
        const float lse = *args.lse.at(job.batch, job.head, token);
        queries[r].delta =
            quad_dot<C::kDim>(args.out.at(job.batch, job.head, token),
                              args.sweep.rows.valued.at(job.batch, job.head, token), args.sweep.dim);
        queries[r].offset = lse * -1.4426950408889634f;
        needs_peaks |= fabsf(lse) > kLargestHalfLse;
    }
    if (__syncthreads_or(needs_peaks)) find_peaks(queries, block);

    UNROLLED_FOR (int r = 0; r < 2; r++) {
        const int row = block.first_row(0) + ptx::lane() / 4 + 8 * r;
        float* at = args.sweep.statistics.at(job.batch, job.head, job.offset + row);
        if (row < job.rows && ptx::lane() % 4 == 0) *reinterpret_cast<Statistics*>(at) = queries[r];
    }
}

}  // namespace cuspear::attention::backward

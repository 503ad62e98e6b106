// Each query's Statistics, and the zeros that the key side starts from. A warp for each strip of queries.
//
// The forward pass's log-sum-exp gives the weights unless it is so large that its rounding would show: beside
// 1e10, log 2 is lost. A block that has such a query finds the peaks and totals of its scores again.
//
// Options: those of sweep.cuh, on the query side; kSharedBytes.
#pragma once
#include "attention/backward/gradient.cuh"
#include "attention/backward/sweep.cuh"
#include "common/group_sum.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention::backward {

// Up to this, its rounding is far below that of 16-bit weights, or like that of float scores.
template <class T>
constexpr float kLargestLse = kIsHalf<T> ? 256.f : 16.f;

template <class C>
struct PrepareArgs {
    SweepArgs<C> sweep;
    View<const typename C::T, 4> out;
    View<const float, 3> lse;
    Gradient<typename C::T> dq;  // Its sums, if given, are cleared; else its result where no key is seen.
    View<u32, 1> counters;       // Optional: those of hopper.cuh.
    int counter_count;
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
    Softmax<true> softmax;
    block.for_each_step([&](int number, int stage) {
        typename Block::Scores s = {};
        block.add_dots(s, 0, stage);
        block.score(s, number);
        softmax.update(s[0], {0.f, 0.f}, block.args.rate);
    });
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        const float total = softmax.total(r);
        queries[r].peak = total == 0.f ? 0.f : softmax.peak[r];
        queries[r].offset = total == 0.f ? -kInfinity : -log2f(total);
    }
}

// With narrow floats, ptxas would spill to fit more blocks than this. Elsewhere its own choice is best.
template <class C>
constexpr int kLeastBlocks = !kIsHalf<typename C::T> && C::kDim <= 64 ? 4 : 0;

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, kLeastBlocks<C>)
    prepare(const __grid_constant__ PrepareArgs<C> args) {
    using Block = Sweep<C, 1, 1>;
    static_assert(Block::kStrips == 1 && !C::kIsKeySide);
    ptx::wait_for_previous_launch();
    for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < args.counter_count;
         i += i64(gridDim.x) * blockDim.x)
        args.counters.data[i] = 0;
    const Job job = args.sweep.job();
    if (!job.exists()) return;
    const Block block = {args.sweep, dynamic_shared<typename Block::Shared, C::kSharedBytes>(), job};

    const Keys seen = args.sweep.side.visible(job, block.first_row(0));
    if (args.dq.sums || (args.dq.result && seen.begin >= seen.end)) {
        const float zeros[C::kDim / 2] = {};
        args.dq.store_rows(job, block.first_row(0), zeros);
    }

    Statistics queries[2] = {};
    bool needs_peaks = false;
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        const int token = job.offset + block.row(0, r);
        const float lse = *args.lse.at(job.batch, job.head, token);
        queries[r].delta =
            quad_dot<C::kDim>(args.out.at(job.batch, job.head, token),
                              args.sweep.rows.valued.at(job.batch, job.head, token), args.sweep.dim);
        queries[r].offset = lse * -1.4426950408889634f;
        needs_peaks |= fabsf(lse) > kLargestLse<typename C::T>;
    }
    if (__syncthreads_or(needs_peaks)) find_peaks(queries, block);

    UNROLLED_FOR (int r = 0; r < 2; r++) {
        const int row = block.first_row(0) + ptx::lane() / 4 + 8 * r;
        float* at = args.sweep.statistics.at(job.batch, job.head, job.offset + row);
        if (row < job.rows && ptx::lane() % 4 == 0) *reinterpret_cast<Statistics*>(at) = queries[r];
    }
}

}  // namespace cuspear::attention::backward

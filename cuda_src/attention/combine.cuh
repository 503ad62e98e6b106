// Joins the splits of each query's keys, in a fixed order. With weight_i = 2^(rate (peak_i - highest peak)):
//
//     out = sum of weight_i out_i / sum of weight_i sum_i
//
// A block makes blockDim.y rows. A warp joins kSplitsPerWarp splits, all loaded at once because the time here
// is latency, and a lane has four channels in each 128. Options: T, kDim, kSplitsPerWarp.
#pragma once
#include "attention/softmax.cuh"
#include "common/divisor.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention {

template <class C>
struct CombineArgs {
    View<typename C::T, 4> out;              // [batch, head, token, channel]
    View<float, 4> lse;                      // Optional.
    View<const float, 4> parts, statistics;  // As Problem's `out` and `statistics`.
    Divisor tokens, heads;
    int rows, splits, dim;
    float rate;
};

template <class C>
__global__ void __launch_bounds__(1024) combine(const __grid_constant__ CombineArgs<C> args) {
    constexpr int kRuns = ceil_div(C::kDim, 128), kSplits = C::kSplitsPerWarp;
    __shared__ RowSums<kRuns * 128> of_all_warps[kWarpSize];
    const int row = blockIdx.x * blockDim.y + threadIdx.y;
    int batch = min(row, args.rows - 1);
    const int token = args.tokens.split_off(batch), head = args.heads.split_off(batch);
    const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize, lane = ptx::lane();
    auto* of_warps = of_all_warps + threadIdx.y * warps;
    const float* statistics = args.statistics.at(batch, head, token);
    const float* parts = args.parts.at(batch, head, token) + 4 * lane;
    ptx::wait_for_previous_launch();

    float peak_and_sum[kSplits][2], part[kSplits][4 * kRuns], peak = -kInfinity;
    UNROLLED_FOR (int i = 0; i < kSplits; i++) {
        const int split = min(warp * kSplits + i, args.splits - 1);
        load_run<2>(peak_and_sum[i], statistics + 2 * split);
        UNROLLED_FOR (int run = 0; run < kRuns; run++) {
            const int first =
                128 * run + 4 * lane < args.dim ? 128 * run : -4 * lane;  // Or any written place.
            load_run<4>(part[i] + 4 * run, parts + split * C::kDim + first);
        }
    }
    UNROLLED_FOR (int i = 0; i < kSplits; i++) peak = fmaxf(peak, peak_and_sum[i][0]);
    float total = 0.f, out[4 * kRuns] = {};
    UNROLLED_FOR (int i = 0; i < kSplits; i++) {
        const float share =
            warp * kSplits + i < args.splits ? share_of_part(peak_and_sum[i][0], peak, args.rate) : 0.f;
        total = fmaf(share, peak_and_sum[i][1], total);
        UNROLLED_FOR (int j = 0; j < 4 * kRuns; j++) out[j] = fmaf(share, part[i][j], out[j]);
    }
    UNROLLED_FOR (int j = 0; j < 4 * kRuns; j++) of_warps[warp].out[j / 4 * 128 + 4 * lane + j % 4] = out[j];
    if (lane == 0) of_warps[warp].peak = peak, of_warps[warp].total = total;
    __syncthreads();
    if (row >= args.rows) return;

    for (int channel = threadIdx.x; channel < args.dim; channel += blockDim.x) {
        float sum = total = 0.f;
        for (int i = 0; i < warps; i++) peak = fmaxf(peak, of_warps[i].peak);
        for (int i = 0; i < warps; i++) {
            const float share = share_of_part(of_warps[i].peak, peak, args.rate);
            total = fmaf(share, of_warps[i].total, total);
            sum = fmaf(share, of_warps[i].out[channel], sum);
        }
        args.out.at(batch, head, token)[channel] = convert<typename C::T>(total == 0.f ? 0.f : sum / total);
    }
    if (args.lse && threadIdx.x == 0) *args.lse.at(batch, head, token) = log_sum_exp(peak, total, args.rate);
}

}  // namespace cuspear::attention

// Joins the splits of each query's keys, in a fixed order. With weight_i = 2^(rate (peak_i - highest peak)):
//
//     out = sum of weight_i out_i / sum of weight_i sum_i
//
// A block makes one row: each warp takes every kWarps-th split, and each lane four channels in 128.
// Options: T, kDim, kWarps.
#pragma once
#include "attention/softmax.cuh"
#include "common/divisor.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention {

template <class C>
struct CombineArgs {
    View<typename C::T, 4> out;  // [batch, head, token, channel]
    View<float, 4> lse;          // Optional.
    View<const float, 4> parts, statistics;  // As Problem's `out` and `statistics`.
    Divisor tokens, heads;
    int splits, dim;
    float rate;
};

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize) combine(const __grid_constant__ CombineArgs<C> args) {
    constexpr int kRuns = ceil_div(C::kDim, 128);
    __shared__ float warp_outs[C::kWarps][kRuns * 128], warp_totals[C::kWarps];
    int batch = blockIdx.x;
    const int token = args.tokens.split_off(batch), head = args.heads.split_off(batch);
    const int warp = threadIdx.x / kWarpSize, lane = ptx::lane();
    const float* statistics = args.statistics.at(batch, head, token);
    const float* parts = args.parts.at(batch, head, token);
    ptx::wait_for_previous_launch();

    float peak = -kInfinity;
    for (int split = lane; split < args.splits; split += kWarpSize) peak = fmaxf(peak, statistics[2 * split]);
    UNROLLED_FOR (int distance = 16; distance; distance /= 2) peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, distance));

    float total = 0.f, out[kRuns][4] = {};
#pragma unroll 4
    for (int split = warp; split < args.splits; split += C::kWarps) {
        const float weight = peak == -kInfinity ? 1.f : ptx::exp2((statistics[2 * split] - peak) * args.rate);
        total = fmaf(weight, statistics[2 * split + 1], total);
        UNROLLED_FOR (int run = 0; run < kRuns; run++) {
            float part[4] = {};
            if (128 * run + 4 * lane < args.dim) load_run<4>(part, parts + split * C::kDim + 128 * run + 4 * lane);
            UNROLLED_FOR (int i = 0; i < 4; i++) out[run][i] = fmaf(weight, part[i], out[run][i]);
        }
    }
    UNROLLED_FOR (int i = 0; i < 4 * kRuns; i++) warp_outs[warp][i / 4 * 128 + 4 * lane + i % 4] = out[i / 4][i % 4];
    if (lane == 0) warp_totals[warp] = total;
    __syncthreads();

    total = 0.f;
    UNROLLED_FOR (float part : warp_totals) total += part;
    for (int channel = threadIdx.x; channel < args.dim; channel += blockDim.x) {
        float sum = 0.f;
        UNROLLED_FOR (const auto& part : warp_outs) sum += part[channel];
        args.out.at(batch, head, token)[channel] = convert<typename C::T>(total == 0.f ? 0.f : sum / total);
    }
    if (args.lse && threadIdx.x == 0) *args.lse.at(batch, head, token) = log_sum_exp(peak, total, args.rate);
}

}  // namespace cuspear::attention

// In place, for each head of q and of k in a packed qkv: an RMS norm, then the rotary embedding of a patch's
// row and column. The result is rounded once.
//
// kLanes neighbouring threads share a head. Each holds kWidth columns and their partners, of both q and k.
// A row of a block's threads takes one patch, and works out its angles while the loads are on their way.
//
// Options: T; kWidth; kLanes, a power of two that covers half a head.
#pragma once
#include "common/group_sum.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"
#include "rope/rotary.cuh"

namespace cuspear::tower {

template <class C>
struct NormAndTurnArgs {
    View<typename C::T, 4> qkv;  // [patch, 3, head, column]
    View<const typename C::T, 1> q_weight, k_weight;
    View<const int, 2> positions;  // [patch, 2]
    rope::Rotary rotary;
    int patches, heads;
    float eps;
};

template <class C>
__global__ void norm_and_turn(const __grid_constant__ NormAndTurnArgs<C> args) {
    constexpr int kWidth = C::kWidth;
    using Run = Pack<typename C::T, kWidth>;
    const int half = args.rotary.pairs;
    const int patch = blockIdx.x * blockDim.y + threadIdx.y;
    const int head = (blockIdx.y * blockDim.x + threadIdx.x) / C::kLanes;
    const int column = threadIdx.x % C::kLanes * kWidth;
    // The others stay for the sake of the shuffles.
    const bool works = patch < args.patches && head < args.heads && column < half;
    ptx::wait_for_previous_launch();

    Run held[2][2] = {};  // [q or k][first or second half]
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        if (works) held[i / 2][i % 2] = Run::load(args.qkv.at(patch, i / 2, head) + i % 2 * half + column);
    }
    if (patch < args.patches)
        args.rotary.prepare_axes(*args.positions.at(patch, 0), *args.positions.at(patch, 1));
    __syncthreads();

    UNROLLED_FOR (int part = 0; part < 2; part++) {
        float squares = 0.f;
        UNROLLED_FOR (const Run& run : held[part]) {
            UNROLLED_FOR (int i = 0; i < kWidth; i++) squares = fmaf(run[i], run[i], squares);
        }
        const float factor = ptx::reciprocal_root(lane_sum<C::kLanes>(squares) / (2 * half) + args.eps);
        if (!works) continue;

        Pack<float, kWidth> normed[2];
        UNROLLED_FOR (int side = 0; side < 2; side++) {
            const Run weights = Run::load((part ? args.k_weight : args.q_weight).data + side * half + column);
            UNROLLED_FOR (int i = 0; i < kWidth; i++)
                normed[side].set(i, held[part][side][i] * factor * weights[i]);
        }
        args.rotary.turn(normed[0], normed[1], column);
        UNROLLED_FOR (int side = 0; side < 2; side++) {
            float results[kWidth];
            UNROLLED_FOR (int i = 0; i < kWidth; i++) results[i] = normed[side][i];
            store_run<kWidth>(args.qkv.at(patch, part, head) + side * half + column, results);
        }
    }
}

}  // namespace cuspear::tower

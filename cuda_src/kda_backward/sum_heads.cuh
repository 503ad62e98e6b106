// The gradients of q and k that several heads share: each is the sum over its group, in a fixed order.
//
// Options: T; kWidth, the channels of one thread.
#pragma once
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct SumHeadsArgs {
    View<const float, 4> source;  // [batch, token, head, channel]
    View<typename C::T, 4> target;
    int batch, tokens, key_heads, key_dim;
    int group;
};

template <class C>
__global__ void sum_heads(const __grid_constant__ SumHeadsArgs<C> args) {
    const i64 index = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * C::kWidth;
    const int width = args.key_heads * args.key_dim, row = index / width, column = index % width;
    const int batch = row / args.tokens, token = row % args.tokens;
    const int key_head = column / args.key_dim, channel = column % args.key_dim;
    ptx::wait_for_previous_launch();
    if (batch >= args.batch) return;

    float sums[C::kWidth] = {};
    for (int member = 0; member < args.group; member++) {
        float terms[C::kWidth];
        load_run<C::kWidth>(terms, args.source.at(batch, token, key_head * args.group + member, channel));
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++) sums[i] += terms[i];
    }
    store_run<C::kWidth>(args.target.at(batch, token, key_head, channel), sums);
}

}  // namespace cuspear::kda

// beta as the backward scans use it: activated, and kept away from 0.
//
// A token's rows of U and of B are both proportional to its beta, so beta's gradient is their product over
// beta^2. A floor far below float32's rounding keeps that quotient defined.
//
// Options: Beta.
#pragma once
#include "common/activation.cuh"
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

constexpr float kLeastStrength = 0x1p-30f;

INLINE float floored(float beta) { return fabsf(beta) < kLeastStrength ? kLeastStrength : beta; }

template <class C>
struct StrengthsArgs {
    View<const typename C::Beta, 3> beta;  // [batch, token, head]
    View<float, 3> strengths;
    int batch, tokens, heads;
    int beta_sigmoid;
};

template <class C>
__global__ void strengths(const __grid_constant__ StrengthsArgs<C> args) {
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const int token = split_off(index, args.tokens),
              head = split_off(index, args.heads);  // As strengths lie.
    const i64 batch = index;
    ptx::wait_for_previous_launch();
    if (batch >= args.batch) return;
    const float raw = convert<float>(*args.beta.at(batch, token, head));
    const float beta = args.beta_sigmoid ? sigmoid(raw) : raw;
    *args.strengths.at(batch, token, head) = floored(beta);
}

}  // namespace cuspear::kda

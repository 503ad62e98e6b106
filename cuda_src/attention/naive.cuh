// Attention as the formula reads, in three launches: S = scale * Q K', P = softmax(S), O = P V.
//
// The first rung of the ladder. S takes memory that is quadratic in length, and every thread fetches its own
// operands from global memory. tiled.cuh removes both costs.
//
// Options: T.
#pragma once
#include "attention/plain_problem.cuh"
#include "attention/row_softmax.cuh"
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention {

template <class C>
struct NaiveArgs {
    PlainProblem<typename C::T> problem;
    View<float, 4> scores;  // [batch, head, query, key], with contiguous rows.
};

// One thread for each score.
template <class C>
__global__ void naive_scores(const __grid_constant__ NaiveArgs<C> args) {
    const auto& p = args.problem;
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const int key = split_off(index, p.keys), query = split_off(index, p.queries);
    const int head = split_off(index, p.heads), batch = index;
    ptx::wait_for_previous_launch();
    if (batch >= p.batch || key >= p.key_end(query)) return;

    float dot = 0.f;
    for (int d = 0; d < p.dim; d++)
        dot += convert<float>(*p.q.at(batch, head, query, d)) *
               convert<float>(*p.k.at(batch, head / p.group, key, d));
    *args.scores.at(batch, head, query, key) = p.scale * dot;
}

// One thread block for each row of scores, which it turns into weights in place.
template <class C>
__global__ void naive_softmax(const __grid_constant__ NaiveArgs<C> args) {
    const auto& p = args.problem;
    u64 index = blockIdx.x;
    const int query = split_off(index, p.queries), head = split_off(index, p.heads), batch = index;
    ptx::wait_for_previous_launch();

    float* row = args.scores.at(batch, head, query);
    row_softmax(row, p.key_end(query), [&](int key) { return row[key]; });
}

// One thread for each element of the output.
template <class C>
__global__ void naive_output(const __grid_constant__ NaiveArgs<C> args) {
    const auto& p = args.problem;
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const int d = split_off(index, p.dim), query = split_off(index, p.queries);
    const int head = split_off(index, p.heads), batch = index;
    ptx::wait_for_previous_launch();
    if (batch >= p.batch) return;

    float sum = 0.f;
    for (int key = 0; key < p.key_end(query); key++)
        sum +=
            *args.scores.at(batch, head, query, key) * convert<float>(*p.v.at(batch, head / p.group, key, d));
    *p.out.at(batch, head, query, d) = convert<typename C::T>(sum);
}

}  // namespace cuspear::attention

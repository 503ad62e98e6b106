// Decoding: forward.cuh, or with kMixes mix.cuh, for up to kTokens tokens after a state, with the same bits.
//
// One thread block takes a whole sequence, so it can update the state in place and no commit has to follow.
// Options: T, Gate; kMixes; kChannels of a thread, to whose size all runs are aligned; kTokens; kMostThreads.
#pragma once
#include "common/activation.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"
#include "swr/blocks.cuh"

namespace cuspear::swr {

template <class C>
struct StepArgs {
    View<const typename C::Gate, 4> a;  // With one channel.
    View<const typename C::T, 4> u;     // v, if kMixes.
    View<const typename C::T, 4> b, c;  // If kMixes.
    View<typename C::T, 4> y;
    View<float, 4> sums;  // [sequence, y or w, head, channel]
    View<int, 1> position;
    Divisor columns_per_head, heads_per_group;
    int columns, tokens, passes;
};

template <class C>
INLINE void step_column(const StepArgs<C>& args, int sequence, int position, int column) {
    constexpr int kChannels = C::kChannels;
    using Token = Pack<typename C::T, kChannels>;
    int head = column;
    const int channel = args.columns_per_head.split_off(head) * kChannels;
    const int group = args.heads_per_group.quotient(head);

    typename C::Gate a[C::kTokens] = {};
    Token u[C::kTokens] = {}, b[C::kTokens] = {}, c[C::kTokens] = {};
    UNROLLED_FOR (int t = 0; t < C::kTokens; t++) {
        if (t >= args.tokens) break;
        a[t] = *args.a.at(sequence, t, head);
        u[t] = Token::load(args.u.at(sequence, t, head, channel));
        if constexpr (C::kMixes) {
            b[t] = Token::load(args.b.at(sequence, t, group, channel));
            c[t] = Token::load(args.c.at(sequence, t, group, channel));
        }
    }
    float y[kChannels], w[kChannels];
    load_run<kChannels>(y, args.sums.at(sequence, 0, head, channel));
    load_run<kChannels>(w, args.sums.at(sequence, 1, head, channel));

    UNROLLED_FOR (int t = 0; t < C::kTokens; t++) {
        if (t >= args.tokens) break;
        const bool opens_block = (position + t) % kSteps == 0;
        const float gate = C::kMixes ? sigmoid(convert<float>(a[t])) : convert<float>(a[t]);
        float results[kChannels];
        UNROLLED_FOR (int i = 0; i < kChannels; i++) {
            const float input = C::kMixes ? sigmoid(b[t][i]) * u[t][i] : u[t][i];
            y[i] = fmaf(gate, !opens_block ? y[i] : args.passes == 2 ? w[i] : 0.f, input);
            w[i] = fmaf(gate, opens_block ? 0.f : w[i], input);
            results[i] = C::kMixes ? fmaf(c[t][i], y[i], u[t][i]) : y[i];
        }
        store_run<kChannels>(args.y.at(sequence, t, head, channel), results);
    }
    UNROLLED_FOR (int i = 0; i < kChannels; i++) y[i] += 0.f, w[i] += 0.f;  // As in commit.cuh.
    store_run<kChannels>(args.sums.at(sequence, 0, head, channel), y);
    store_run<kChannels>(args.sums.at(sequence, 1, head, channel), w);
}

template <class C>
__global__ void __launch_bounds__(C::kMostThreads) step(const __grid_constant__ StepArgs<C> args) {
    const int sequence = blockIdx.x;
    ptx::wait_for_previous_launch();
    const int position = *args.position.at(sequence) & (kSteps - 1);
    for (int column = threadIdx.x; column < args.columns; column += blockDim.x)
        step_column(args, sequence, position, column);
    __syncthreads();
    if (threadIdx.x == 0) *args.position.at(sequence) = (position + args.tokens) % kSteps;
}

}  // namespace cuspear::swr

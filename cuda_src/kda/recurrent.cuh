// The delta rule a token at a time, in float32: for decode, and for whatever the chunked kernels do not take.
//
// A thread block takes some value columns of one head of one sequence, and holds that part of the state in
// registers from the first token to the last. It stages kTokens tokens at once in shared memory, each thread
// applying the gate to its own channels; then each warp steps through them alone.
//
// Options: those of StateTile and Activations; the types T, Gate and Beta; kWarps and kTokens.
#pragma once
#include "common/divisor.cuh"
#include "common/packing.cuh"
#include "kda/activations.cuh"
#include "kda/state_tile.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct RecurrentArgs {
    View<const typename C::T, 4> q, k, v;  // [batch, token, head, channel]
    View<const typename C::Gate, 4> g;
    View<const typename C::Beta, 3> beta;
    View<typename C::T, 4> o;
    View<float, 4> state;  // Optional: [sequence, head, key, column].
    Activations<C> activations;
    Packing packing;
    Divisor slices;  // Thread blocks across a head's columns.
    Divisor heads;
    Divisor group;  // Heads that share their q and k.
    int value_dim;
};

template <class C>
struct RecurrentBlock {
    using T = typename C::T;
    using Tile = StateTile<C>;
    static constexpr int kThreads = kWarpSize * C::kWarps, kColumns = Tile::kWarpColumns * C::kWarps;
    static constexpr int kTokens = C::kTokens, kPasses = ceil_div(Tile::kPaddedKeys, kThreads);

    struct Token {
        typename Tile::Keys keys;
        float v[kColumns];
        float strength;
    };

    const RecurrentArgs<C>& args;
    int batch, head, first_column;

    // All loads are issued before the first is used, so staging waits for memory once.
    INLINE void stage(Token* staged, int first, int count) const {
        const int thread = threadIdx.x, key_head = args.group.quotient(head), column = first_column + thread;
        T q[kTokens][kPasses] = {}, k[kTokens][kPasses] = {}, v[kTokens] = {};
        typename C::Gate g[kTokens][kPasses] = {};
        typename C::Beta beta[kTokens] = {};
        UNROLLED_FOR (int t = 0; t < kTokens; t++) {
            const int token = first + min(t, count - 1);
            UNROLLED_FOR (int pass = 0; pass < kPasses; pass++) {
                const int key = pass * kThreads + thread;
                if (key >= C::kKeyDim) continue;
                q[t][pass] = *args.q.at(batch, token, key_head, key);
                k[t][pass] = *args.k.at(batch, token, key_head, key);
                g[t][pass] = *args.g.at(batch, token, head, key);
            }
            if (thread < kColumns && column < args.value_dim) v[t] = *args.v.at(batch, token, head, column);
            beta[t] = *args.beta.at(batch, token, head);
        }
        float bias[kPasses];
        UNROLLED_FOR (int pass = 0; pass < kPasses; pass++)
            bias[pass] = args.activations.bias(head, min(pass * kThreads + thread, C::kKeyDim - 1));
        const auto gate = args.activations.gate(head);

        UNROLLED_FOR (int t = 0; t < kTokens; t++) {
            UNROLLED_FOR (int pass = 0; pass < kPasses; pass++) {
                const int key = pass * kThreads + thread;
                if (key >= Tile::kPaddedKeys) continue;
                staged[t].keys.q[key] = convert<float>(q[t][pass]);
                staged[t].keys.k[key] = convert<float>(k[t][pass]);
                staged[t].keys.decay[key] = gate.decay(convert<float>(g[t][pass]), bias[pass]);
            }
            if (thread < kColumns) staged[t].v[thread] = convert<float>(v[t]);
            if (thread == 0) staged[t].strength = args.activations.strength(convert<float>(beta[t]));
        }
    }

    INLINE void report(int token, const float (&o)[Tile::kRun]) const {
        const int column = first_column + Tile::column();
        UNROLLED_FOR (int c = 0; c < Tile::kRun; c++) {
            if (Tile::reports() && column + c < args.value_dim)
                *args.o.at(batch, token, head, column + c) = convert<T>(o[c]);
        }
    }
};

template <class C>
__global__ void __launch_bounds__(kWarpSize* C::kWarps)
    recurrent(const __grid_constant__ RecurrentArgs<C> args) {
    using Block = RecurrentBlock<C>;
    using Tile = StateTile<C>;
    __shared__ typename Block::Token staged[C::kTokens];

    int sequence = blockIdx.x;
    const int first_column = args.slices.split_off(sequence) * Block::kColumns;
    const int head = args.heads.split_off(sequence);
    ptx::wait_for_previous_launch();
    const Span span = args.packing.span(sequence);
    if (span.end <= span.begin) return;
    const Block block{args, span.batch, head, first_column};
    if (sequence == args.packing.count) {
        for (int token = span.begin; token < span.end; token++) block.report(token, {});
        return;
    }

    const int column = first_column + Tile::column(), columns = args.state ? args.value_dim - column : 0;
    float* state = args.state.at(sequence, head, 0, column);
    Tile tile = {};
    tile.load(state, args.state.stride[2], args.state.stride[3], columns);
    for (int first = span.begin; first < span.end; first += C::kTokens) {
        const int count = min(span.end - first, C::kTokens);
        block.stage(staged, first, count);
        __syncthreads();
        for (int t = 0; t < count; t++) {
            float o[Tile::kRun];
            tile.write(staged[t].keys, staged[t].v + Tile::column(), staged[t].strength, args.activations);
            if constexpr (C::kTokens == 1)
                tile.store(state, args.state.stride[2], args.state.stride[3], columns);
            tile.read(o, staged[t].keys, args.activations);
            block.report(first + t, o);
        }
        if constexpr (C::kTokens == 1) return;  // Planned only for rows of one token.
        __syncthreads();
    }
    tile.store(state, args.state.stride[2], args.state.stride[3], columns);
}

}  // namespace cuspear::kda

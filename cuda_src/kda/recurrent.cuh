// The delta rule a token at a time, in float32: for decode, and for whatever the chunked kernels do not take.
//
// A thread block takes some value columns of one head of one sequence, and holds that part of the state in
// registers from the first token to the last. It stages kTokens tokens at once in shared memory, each thread
// applying the gate to its own channels, and then steps through them.
//
// Options: those of StateTile and Activations; the types T, Gate and Beta; kTokens, which is 1 only for
// rows of one token that are not packed.
#pragma once
#include "common/divisor.cuh"
#include "common/packing.cuh"
#include "kda/activations.cuh"
#include "kda/state_tile.cuh"
#include "ptx/address.cuh"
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

// A thread's share of the tokens: some keys and at most one value column to stage, and its outputs.
template <class C>
struct TokenStream {
    using T = typename C::T;
    using Tile = StateTile<C>;
    static constexpr int kThreads = kWarpSize * C::kWarps, kTokens = C::kTokens;
    static constexpr int kPasses = ceil_div(Tile::kPaddedKeys, kThreads);
    static_assert(Tile::kColumns <= kThreads);

    struct Fetched {
        T q[kPasses], k[kPasses], v;
        typename C::Gate g[kPasses];
        typename C::Beta beta;
    };

    const RecurrentArgs<C>& args;
    // At token 0 of the batch row. Threads past the last key or column read that one, so no load has a
    // branch.
    const T *q[kPasses], *k[kPasses], *v;
    const typename C::Gate* g[kPasses];
    const typename C::Beta* beta;
    T* o;
    int outputs;  // How many columns from `o` on this thread writes.
    Fetched fetched[kTokens];

    static INLINE int key(int pass) { return pass * kThreads + threadIdx.x; }
    static INLINE int read_key(int pass) { return min(key(pass), C::kKeyDim - 1); }

    INLINE TokenStream(const RecurrentArgs<C>& args, int batch, int head, int first_column) : args(args) {
        const int key_head = args.group.quotient(head), column = first_column + Tile::column();
        UNROLLED_FOR (int pass = 0; pass < kPasses; pass++) {
            q[pass] = ptx::computed_now(args.q.at(batch, 0, key_head, read_key(pass)));
            k[pass] = ptx::computed_now(args.k.at(batch, 0, key_head, read_key(pass)));
            g[pass] = ptx::computed_now(args.g.at(batch, 0, head, read_key(pass)));
        }
        const int staged_column = min(first_column + int(threadIdx.x) % Tile::kColumns, args.value_dim - 1);
        v = ptx::computed_now(args.v.at(batch, 0, head, staged_column));
        beta = ptx::computed_now(args.beta.at(batch, 0, head));
        o = ptx::computed_now(args.o.at(batch, 0, head, column));
        outputs = Tile::reports() ? args.value_dim - column : 0;
    }

    // Starts to load the tokens from `first`, repeating the last one where they run out.
    INLINE void fetch(int first, int end) {
        UNROLLED_FOR (int t = 0; t < kTokens; t++) {
            const int token = kTokens == 1 ? 0 : min(first + t, end - 1);
            UNROLLED_FOR (int pass = 0; pass < kPasses; pass++) {
                fetched[t].q[pass] = q[pass][token * args.q.stride[1]];
                fetched[t].k[pass] = k[pass][token * args.k.stride[1]];
                fetched[t].g[pass] = g[pass][token * args.g.stride[1]];
            }
            fetched[t].v = v[token * args.v.stride[1]];
            fetched[t].beta = beta[token * args.beta.stride[1]];
        }
    }

    template <class Gate>
    INLINE void stage(typename Tile::Token* staged, const Gate& gate, const float (&bias)[kPasses]) const {
        UNROLLED_FOR (int t = 0; t < kTokens; t++) {
            UNROLLED_FOR (int pass = 0; pass < kPasses; pass++) {
                if (Tile::kPaddedKeys % kThreads && key(pass) >= Tile::kPaddedKeys) continue;
                const bool exists = Tile::kPaddedKeys == C::kKeyDim || key(pass) < C::kKeyDim;
                staged[t].q[key(pass)] = exists ? convert<float>(fetched[t].q[pass]) : 0.f;
                staged[t].k[key(pass)] = exists ? convert<float>(fetched[t].k[pass]) : 0.f;
                staged[t].decay[key(pass)] = gate.decay(convert<float>(fetched[t].g[pass]), bias[pass]);
            }
            const float value = convert<float>(fetched[t].v);
            const float strength = args.activations.strength(convert<float>(fetched[t].beta));
            if (threadIdx.x < Tile::kColumns) staged[t].v[threadIdx.x] = value;
            if (threadIdx.x == 0) staged[t].strength = strength;
        }
    }

    INLINE void report(int token, const float (&results)[Tile::kRun]) const {
        T* target = o + token * args.o.stride[1];
        UNROLLED_FOR (int c = 0; c < Tile::kRun; c++) {
            if (c < outputs) target[c * args.o.stride[3]] = convert<T>(results[c]);
        }
    }
};

template <class C>
__global__ void __launch_bounds__(kWarpSize* C::kWarps)
    recurrent(const __grid_constant__ RecurrentArgs<C> args) {
    using Stream = TokenStream<C>;
    using Tile = StateTile<C>;
    __shared__ typename Tile::Token staged[C::kTokens];

    // A decode step is short, so its addresses are worked out while the launch before it still runs.
    int sequence = blockIdx.x;
    const int first_column = args.slices.split_off(sequence) * Tile::kColumns;
    const int head = args.heads.split_off(sequence);
    const int column = first_column + Tile::column(), columns = args.state ? args.value_dim - column : 0;
    float* state = ptx::computed_now(args.state.at(sequence, head, 0, column));
    Stream stream(args, args.packing.cu_seqlens ? 0 : sequence, head, first_column);
    // Never taken. Without a branch here, ptxas moves the wait above that arithmetic.
    if (sequence > args.packing.count) return;
    ptx::wait_for_previous_launch();

    const Span span = C::kTokens == 1 ? Span{sequence, 0, 1} : args.packing.span(sequence);
    if (span.end <= span.begin) return;
    if (C::kTokens > 1 && sequence == args.packing.count) {
        for (int token = span.begin; token < span.end; token++) stream.report(token, {});
        return;
    }

    // The small loads go first, so that the gates are ready when the state arrives.
    stream.fetch(span.begin, span.end);
    float bias[Stream::kPasses];
    UNROLLED_FOR (int pass = 0; pass < Stream::kPasses; pass++)
        bias[pass] = args.activations.bias(head, Stream::read_key(pass));
    Tile tile = {};
    tile.load(state, args.state.stride[2], args.state.stride[3], columns);
    const auto gate = args.activations.gate(head);

    for (int first = span.begin; first < span.end; first += C::kTokens) {
        if (first > span.begin) __syncthreads();
        stream.stage(staged, gate, bias);
        __syncthreads();
        if (first + C::kTokens < span.end) stream.fetch(first + C::kTokens, span.end);
        for (int t = 0; t < min(span.end - first, C::kTokens); t++) {
            float o[Tile::kRun];
            tile.step(o, staged[t], args.activations);
            stream.report(first + t, o);
        }
    }
    tile.store(state, args.state.stride[2], args.state.stride[3], columns);
}

}  // namespace cuspear::kda

// The tokens of one sequence and head, on their way to a StateTile.
//
// A thread block stages kTokens of them at once in shared memory, each thread applying the gate to its own
// channels, and then steps through them while the next are being loaded.
//
// Options: kTokens, which is 1 only for rows of one token that are not packed; and those of inputs.cuh and
// state_tile.cuh.
#pragma once
#include "common/packing.cuh"
#include "kda/inputs.cuh"
#include "kda/state_tile.cuh"
#include "ptx/address.cuh"

namespace cuspear::kda {

template <class C>
struct TokenStream {
    using T = typename C::T;
    using Tile = StateTile<C>;

    // Touches no memory. `columns` exist from `first_column` on. Threads past the last key or column read
    // that one, so no load has a branch.
    INLINE TokenStream(const Inputs<C>& inputs, const View<const T, 4>& values, int batch, int head,
                       int first_column, int columns)
        : inputs(inputs), value_stride(values.stride[1]), head(head), has_column(threadIdx.x < columns) {
        const int key_head = inputs.key_head(head);
        UNROLLED_FOR (int pass = 0; pass < kPasses; pass++) {
            q[pass] = ptx::computed_now(inputs.q.at(batch, 0, key_head, read_key(pass)));
            k[pass] = ptx::computed_now(inputs.k.at(batch, 0, key_head, read_key(pass)));
            g[pass] = ptx::computed_now(inputs.g.at(batch, 0, head, read_key(pass)));
        }
        const int column = first_column + min(int(threadIdx.x) % Tile::kColumns, columns - 1);
        v = ptx::computed_now(values.at(batch, 0, head, column));
        beta = ptx::computed_now(inputs.beta.at(batch, 0, head));
    }

    // Starts the first loads of a span that has tokens.
    INLINE void start(Span span) {
        origin = span.begin;
        length = span.end - span.begin;
        fetch(0);
        UNROLLED_FOR (int pass = 0; pass < kPasses; pass++)
            bias[pass] = inputs.activations.bias(head, key(pass));
    }

    // Calls step(staged token, its place in the batch row) for each in turn. By the whole thread block.
    template <class Step>
    INLINE void for_each(Step step) {
        __shared__ typename Tile::Token staged[kTokens];
        const auto gate = inputs.activations.gate(head);
        for (int first = 0; first < length; first += kTokens) {
            if (first > 0) __syncthreads();
            UNROLLED_FOR (int t = 0; t < kTokens; t++) stage(staged[t], fetched[t], gate);
            __syncthreads();
            if (first + kTokens < length) fetch(first + kTokens);
            for (int t = 0; t < min(length - first, kTokens); t++) step(staged[t], place(first + t));
        }
    }

  private:
    static constexpr int kThreads = kWarpSize * C::kWarps, kTokens = C::kTokens;
    static constexpr int kPasses = ceil_div(Tile::kHeldKeys, kThreads);
    static_assert(Tile::kColumns <= kThreads);

    // A thread's share of a token: some keys, and at most one value column.
    struct Fetched {
        T q[kPasses], k[kPasses], v;
        typename C::Gate g[kPasses];
        typename C::Beta beta;
    };

    const Inputs<C>& inputs;
    i64 value_stride;
    int head;
    bool has_column;
    const T *q[kPasses], *k[kPasses], *v;  // At token 0 of the batch row, as are the next two.
    const typename C::Gate* g[kPasses];
    const typename C::Beta* beta;
    int origin, length;
    float bias[kPasses];
    Fetched fetched[kTokens];

    static INLINE int key(int pass) { return pass * kThreads + threadIdx.x; }
    static INLINE int read_key(int pass) { return min(key(pass), C::kKeyDim - 1); }
    INLINE int place(int step) const { return origin + step; }

    // Starts to load the tokens from step `first`, repeating the last one where they run out.
    INLINE void fetch(int first) {
        UNROLLED_FOR (int t = 0; t < kTokens; t++) {
            const int token = kTokens == 1 ? 0 : place(min(first + t, length - 1));
            UNROLLED_FOR (int pass = 0; pass < kPasses; pass++) {
                fetched[t].q[pass] = q[pass][token * inputs.q.stride[1]];
                fetched[t].k[pass] = k[pass][token * inputs.k.stride[1]];
                fetched[t].g[pass] = g[pass][token * inputs.g.stride[1]];
            }
            fetched[t].v = v[token * value_stride];
            fetched[t].beta = beta[token * inputs.beta.stride[1]];
        }
    }

    INLINE void stage(typename Tile::Token& staged, const Fetched& raw,
                      const HeadGate<typename C::GateForm>& gate) const {
        UNROLLED_FOR (int pass = 0; pass < kPasses; pass++) {
            if (Tile::kHeldKeys % kThreads && key(pass) >= Tile::kHeldKeys) continue;
            const bool exists = Tile::kHeldKeys == C::kKeyDim || key(pass) < C::kKeyDim;
            staged.q[key(pass)] = exists ? convert<float>(raw.q[pass]) : 0.f;
            staged.k[key(pass)] = exists ? convert<float>(raw.k[pass]) : 0.f;
            staged.decay[key(pass)] = gate.decay(convert<float>(raw.g[pass]), bias[pass]);
        }
        const float value = convert<float>(raw.v);
        const float strength = inputs.activations.strength(convert<float>(raw.beta));
        if (threadIdx.x < Tile::kColumns) staged.v[threadIdx.x] = has_column ? value : 0.f;
        if (threadIdx.x == 0) staged.strength = strength;
    }
};

}  // namespace cuspear::kda

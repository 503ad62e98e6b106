// The gradients of one key channel of one chunk, by one thread, in float32.
//
// At token t, the channel's row of the state is a mix of its row in S and of the rows U_j, j <= t. The weight
// h of U_j starts as k_j, that of S as 1, and each token multiplies it by its decay. Its gradient x starts at
// the chunk's end and goes the other way, taking in what each token reads:
//
//     x += (Y_t . U_j) q_t + (B_t . U_j) k_t      dq_t += (Y_t . U_j) h      dg_t += h x
//     x *= exp(g_t)                               dk_t += (B_t . U_j) h      and at last, dk_j += x
//
// Nothing is divided and no running sums cancel, so dg is as accurate for strong decays as for weak ones.
//
// Options: KeyGradient, the type of dq and dk; kPaddedKeys, a multiple of 32; and those of kda/inputs.cuh
// and, for TapedArgs, of tape.cuh.
#pragma once
#include "kda/chunk_scores.cuh"
#include "kda/inputs.cuh"
#include "kda_backward/gate_slopes.cuh"
#include "kda_backward/strengths.cuh"
#include "kda_backward/tape.cuh"

namespace cuspear::kda {

using PerToken = float[kChunkTokens];

// What belongs to one token and head. All are 0 past a sequence's end.
struct TokenFactors {
    float y;           // Y over dO.
    float dv;          // dv over B.
    float dbeta;       // dbeta over B . U.
    float query, key;  // s and r.
};

template <class C>
struct GradientArgs {
    Inputs<C> inputs;
    View<const typename C::T, 4> dy;
    View<typename C::KeyGradient, 4> dq, dk;  // For each head of v.
    View<typename C::T, 4> dv;
    View<typename C::Gate, 4> dg;
    View<typename C::Beta, 3> dbeta;
    EndStates states;
    View<float, 3> gate_sums;  // For raw gates, partial: [dt_bias or A_log, part and block, channel].
    Packing packing;
    Divisor heads;
    int value_dim;

    // The floor under the strength comes out of dv again, so there a beta of 0 gives exactly 0.
    INLINE TokenFactors factors(float beta, float strength, float s, float r) const {
        const float inverse = ptx::reciprocal(strength * r);
        const Activations<C>& activations = inputs.activations;
        const float slope = activations.beta_sigmoid ? Sigmoid::slope(beta) : 1.f;
        return {activations.scale * s, -activations.strength(beta) * inverse, -slope * inverse * inverse, s,
                r};
    }

    INLINE void store_gate_sums(int part, int channel, GateGradients sums) const {
        if (!gate_sums || channel >= C::kKeyDim) return;
        const i64 row = i64(part) * gridDim.x + blockIdx.x;
        *gate_sums.at(0, row, channel) = sums.z;
        *gate_sums.at(1, row, channel) = sums.A_log;
    }

    // By the whole block.
    INLINE void write_zeros(TokenRun run, int head) const {
        for (int token = run.token; token < run.token + run.length; token++) {
            for (int c = threadIdx.x; c < C::kKeyDim; c += blockDim.x) {
                *dq.at(run.batch, token, head, c) = *dk.at(run.batch, token, head, c) = {};
                if (C::kChannelGates || c == 0) *dg.at(run.batch, token, head, c) = {};
            }
            for (int c = threadIdx.x; c < value_dim; c += blockDim.x) *dv.at(run.batch, token, head, c) = {};
            if (threadIdx.x == 0) *dbeta.at(run.batch, token, head) = {};
        }
    }
};

template <class C>
struct TapedArgs {
    GradientArgs<C> gradients;
    Tape<C> tape;

    INLINE TokenFactors factors(TokenRun run, int row, int head) const {
        if (row >= run.length) return {};
        const auto read = [&](const auto& view) {
            return convert<float>(*view.at(run.batch, run.token + row, head));
        };
        return gradients.factors(read(gradients.inputs.beta), read(tape.strengths), read(tape.query_factors),
                                 read(tape.key_factors));
    }
};

// Y_t . U_j and B_t . U_j as [j][t], in shared memory.
struct alignas(16) TokenProducts {
    PerToken queries[kChunkTokens], keys[kChunkTokens];
};

// With S and X the channel's rows of the chunk's entry state and of its exit state's gradient:
struct StateProducts {
    PerToken queries, keys;  // Y_t . S, B_t . S
    PerToken written;        // U_j . X
    float through;           // S . X

    INLINE float written_by(int j) const { return written[j]; }
};

// For a chunk in which S and X are 0.
struct NoStateProducts {
    INLINE float written_by(int) const { return 0.f; }
};

// A sum for each token over the channels of a chunk, which lie in kWarps warps. In shared memory.
template <int kWarps>
struct alignas(8) ChannelSums {
    PerToken warps[kWarps];

    // Each exchange halves the tokens that a quad has. The block must sync before `total`.
    INLINE void add(PerToken& terms, int warp) {
        UNROLLED_FOR (int round = 1; round <= 3; round++) {
            const int half = kChunkTokens >> round;
            const bool keeps_later = quad() & half / 2;
            UNROLLED_FOR (int t = 0; t < kChunkTokens / 2; t++) {
                if (t >= half) break;
                const float early = terms[t], late = terms[t + half];
                const float received = __shfl_xor_sync(kWholeWarp, keeps_later ? early : late, 2 * half);
                terms[t] = (keeps_later ? late : early) + received;
            }
        }
        const float sums[2] = {quad_sum(terms[0]), quad_sum(terms[1])};
        if (quad_lane() == 0) store_run<2>(warps[warp] + 2 * quad(), sums);
    }
    INLINE float total(int token) const {
        float sum = 0.f;
        UNROLLED_FOR (const auto& warp : warps) sum += warp[token];
        return sum;
    }
};

template <int kWarps>
struct ChunkSums {
    ChannelSums<kWarps> q, k, g;
};

// One channel or column of the first `length` tokens, and zeros after them.
template <int kTokens, class Element>
INLINE void load_tokens(Element (&raw)[kTokens], const Element* source, i64 stride, int length) {
    UNROLLED_FOR (int t = 0; t < kTokens; t++) {
        __builtin_assume(__isGlobal(source));
        raw[t] = t < length ? *source : Element{};
        source = ptx::advance(source, stride);
    }
}

template <int kTokens, class Element>
INLINE void store_tokens(Element* target, i64 stride, const float* values, int length) {
    UNROLLED_FOR (int t = 0; t < kTokens; t++) {
        const Element value = convert<Element>(values[t]);
        if (t < length) *target = value;
        target = ptx::advance(target, stride);
    }
}

// It is unrolled for the first kTokens of a chunk, and the run must have no more.
template <class C, int kTokens = kChunkTokens>
struct Channel {
    static constexpr int kWarps = C::kPaddedKeys / kWarpSize;
    using Sums = ChunkSums<kWarps>;

    const GradientArgs<C>& args;
    TokenRun run;
    int head, channel;
    int length;                                    // 0 for a thread beyond the last channel.
    typename C::T raw_q[kTokens], raw_k[kTokens];  // Still on their way from memory.
    typename C::Gate raw_g[kTokens];
    PerToken q, k;
    PerToken dq, dk, dg = {};
    HeadGate<typename C::GateForm> gate;
    float bias;

    INLINE Channel(const GradientArgs<C>& args, TokenRun run, int head, int channel)
        : args(args), run(run), head(head), channel(channel), length(channel < C::kKeyDim ? run.length : 0) {
        load(raw_q, args.inputs.q, args.inputs.key_head(head));
        load(raw_k, args.inputs.k, args.inputs.key_head(head));
        load(raw_g, args.inputs.g, head);
        bias = args.inputs.activations.bias(head, channel);
        gate = args.inputs.activations.gate(head);
    }

    INLINE float decay_at(int t) const {
        const float decay = gate.decay(convert<float>(raw_g[t]), bias);
        return t < length ? decay : 1.f;
    }

    // Writes all but dv, and adds to `gate_sums`. Every thread of the block must come here.
    template <class Products>
    INLINE void finish(const Products& state, const TokenProducts& tokens, const TokenFactors* factors,
                       Sums& sums, GateGradients& gate_sums) {
        const auto& activations = args.inputs.activations;
        PerToken decay;
        UNROLLED_FOR (int t = 0; t < kTokens; t++) {
            q[t] = convert<float>(raw_q[t]);
            k[t] = convert<float>(raw_k[t]);
            decay[t] = decay_at(t);
            dq[t] = dk[t] = dg[t] = 0.f;
        }
        if constexpr (kSame<Products, StateProducts>)
            follow(decay, 0, 1.f, state.through, state.queries, state.keys);
        // As a branch, this also keeps what follows it from being computed early and spilled.
        if (length > 0) {
            UNROLLED_FOR (int j = kTokens - 1; j >= 0; j--) {
                dk[j] += follow(decay, j + 1, k[j], state.written_by(j), tokens.queries[j], tokens.keys[j]);
                dq[j] += tokens.queries[j][j] * k[j];
                dk[j] += tokens.queries[j][j] * q[j];
            }
        }

        UNROLLED_FOR (int t = 0; t < kTokens; t++) dg[t] = t < length ? dg[t] : 0.f;
        if (args.gate_sums) {  // For raw gates.
            UNROLLED_FOR (int t = 0; t < kTokens; t++) {
                const GateGradients gradients = through_gate(gate, convert<float>(raw_g[t]) + bias, dg[t]);
                dg[t] = gradients.z;
                gate_sums.z += gradients.z;
                gate_sums.A_log += gradients.A_log;
            }
        }
        if constexpr (C::kChannelGates) {
            store(args.dg, dg);
        } else {
            sums.g.add(dg, channel / kWarpSize);
        }
        if (activations.normalize_qk) {
            add_products(sums.q, q, dq);
            add_products(sums.k, k, dk);
        }
        __syncthreads();
        if (activations.normalize_qk) {
            through_norm(dq, q, sums.q, factors[ptx::lane() % kChunkTokens].query);
            through_norm(dk, k, sums.k, factors[ptx::lane() % kChunkTokens].key);
        }
        store(args.dq, dq);
        store(args.dk, dk);
        if (channel < min(run.length, kChunkTokens)) store_scalars(channel, tokens, factors[channel], sums);
    }

  private:
    template <class Element>
    INLINE void load(Element (&raw)[kTokens], const View<const Element, 4>& view, int its_head) const {
        load_tokens(raw, view.at(run.batch, run.token, its_head, channel), view.stride[1], length);
    }

    template <class Element>
    INLINE void store(const View<Element, 4>& view, const PerToken& values) const {
        store_tokens<kTokens>(view.at(run.batch, run.token, head, channel), view.stride[1], values, length);
    }

    // Follows a weight from token `first` to the chunk's end, and its gradient back. Returns the gradient.
    INLINE float follow(const PerToken& decay, int first, float weight, float x, const PerToken& queries,
                        const PerToken& keys) {
        PerToken h;
        UNROLLED_FOR (int t = 0; t < kTokens; t++) {
            if (t >= first) h[t] = weight *= decay[t];
        }
        UNROLLED_FOR (int t = kTokens - 1; t >= 0; t--) {
            if (t < first) break;
            x = fmaf(queries[t], q[t], fmaf(keys[t], k[t], x));
            dq[t] += queries[t] * h[t];
            dk[t] += keys[t] * h[t];
            dg[t] += x * h[t];
            x *= decay[t];
        }
        return x;
    }

    INLINE void add_products(ChannelSums<kWarps>& sums, const PerToken& x, const PerToken& dx) const {
        PerToken terms = {};
        UNROLLED_FOR (int t = 0; t < kTokens; t++) terms[t] = x[t] * dx[t];
        sums.add(terms, channel / kWarpSize);
    }

    // dx -= x factor^2 (x . dx)
    static INLINE void through_norm(PerToken& dx, const PerToken& x, const ChannelSums<kWarps>& products,
                                    float factor) {
        const float share = factor * factor * products.total(ptx::lane() % kChunkTokens);
        UNROLLED_FOR (int t = 0; t < kTokens; t++) dx[t] -= x[t] * __shfl_sync(kWholeWarp, share, t);
    }

    INLINE void store_scalars(int t, const TokenProducts& tokens, const TokenFactors& factors,
                              const Sums& sums) const {
        const int token = run.token + t;
        *args.dbeta.at(run.batch, token, head) = convert<typename C::Beta>(factors.dbeta * tokens.keys[t][t]);
        if constexpr (!C::kChannelGates)
            *args.dg.at(run.batch, token, head) = convert<typename C::Gate>(sums.g.total(t));
    }
};

}  // namespace cuspear::kda

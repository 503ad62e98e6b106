// From the raw q, k, g and beta of one chunk and head to a PreparedChunk, by one warp.
//
// Options: kPaddedKeys, a multiple of 32; kPreparedAhead; and those of inputs.cuh, with kKeyDim a multiple
// of 8.
#pragma once
#include "kda/chunk_scores.cuh"
#include "kda/inputs.cuh"
#include "kda/token_run.cuh"
#include "ptx/address.cuh"

namespace cuspear::kda {

// A head's dt_bias, in shared memory.
template <class C>
struct HeadBias {
    alignas(16) float channels[C::kPaddedKeys];

    // By one warp. Its readers must sync afterwards.
    INLINE void load(const Activations<C>& activations, int head) {
        UNROLLED_FOR (int c = 0; c < C::kPaddedKeys; c += kWarpSize) {
            channels[c + ptx::lane()] = activations.bias(head, c + ptx::lane());
        }
    }
};

// result = inverse(I + A) D, where `system` holds A below its diagonal and D on it; the two may be one.
// Forward substitution, a column for each lane: a series in A would cancel badly on repeated keys.
INLINE void solve_triangle(TokenMatrix& result, TokenMatrix& system) {
    const int column = ptx::lane();
    float x[kChunkTokens];
    __syncwarp();
    UNROLLED_FOR (int i = 0; i < kChunkTokens; i++) {
        Floats row[kChunkTokens / 4];
        UNROLLED_FOR (int part = 0; part <= i / 4; part++) row[part] = system.row(i)[part];
        x[i] = i == column ? row[i / 4].values[i % 4] : 0.f;
        UNROLLED_FOR (int j = 0; j < i; j++) x[i] -= row[j / 4].values[j % 4] * x[j];
    }
    __syncwarp();
    if (column >= kChunkTokens) return;
    UNROLLED_FOR (int i = 0; i < kChunkTokens; i++) {
        result.row(i)[column / 4].values[column % 4] = before_tf32(x[i]);
    }
}

template <class C>
struct Preparer {
    using T = typename C::T;
    using Gate = typename C::Gate;
    using Chunk = PreparedChunk<C::kPaddedKeys>;

    const Inputs<C>& inputs;
    const HeadBias<C>& bias;
    int head, key_head;
    HeadGate<typename C::GateForm> gate;

    INLINE Preparer(const Inputs<C>& inputs, const HeadBias<C>& bias, int head)
        : inputs(inputs),
          bias(bias),
          head(head),
          key_head(inputs.key_head(head)),
          gate(inputs.activations.gate(head)) {}

    // Starts to bring the first chunk of `run` into L2.
    INLINE void prefetch(TokenRun run) const {
        const int row = ptx::lane() / 2;
        if (row >= run.length) return;
        prefetch_row(inputs.q.at(run.batch, run.token + row, key_head));
        prefetch_row(inputs.k.at(run.batch, run.token + row, key_head));
        if constexpr (C::kChannelGates) prefetch_row(inputs.g.at(run.batch, run.token + row, head));
    }

    // Prepares the first chunk of `run`. `scratch` is in shared memory, and may be chunk.solve.
    INLINE void prepare(Chunk& chunk, TokenMatrix& scratch, TokenRun run) const {
        Token tokens[2] = {token(run, 0), token(run, 1)};
        Raw next[2] = {tokens[0].load_next(0), tokens[1].load_next(0)};
        // Blocks that prepare ahead have no register to spare for beta, and warps enough to wait for it.
        auto beta = C::kPreparedAhead ? typename C::Beta{} : load_beta(run);
        ChannelDecays decays[4];
        if constexpr (!C::kChannelGates) {
            decays[0] = ChannelDecays::of(tokens[0].head_decay(bias), tokens[1].head_decay(bias));
            decays[1] = decays[2] = decays[3] = decays[0];
        }

        Scores scores;
#pragma unroll 1
        for (int first = 0; first < Chunk::kSlices; first += 2) {
            const Raw raw[2] = {next[0], next[1]};
            if (first + 2 < Chunk::kSlices) {
                UNROLLED_FOR (int odd = 0; odd < 2; odd++) next[odd] = tokens[odd].load_next(first + 2);
            }
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                const int channel = first_channel(first) + 4 * half;
                const Floats biases = *reinterpret_cast<const Floats*>(bias.channels + channel);
                Slice q, k;
                UNROLLED_FOR (int c = 0; c < 4; c++) {
                    UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
                        q.values[odd][c] = raw[odd].q[4 * half + c];
                        k.values[odd][c] = raw[odd].k[4 * half + c];
                    }
                    if constexpr (C::kChannelGates) {
                        decays[c] =
                            ChannelDecays::of(tokens[0].gate.decay(raw[0].g[4 * half + c], biases.values[c]),
                                              tokens[1].gate.decay(raw[1].g[4 * half + c], biases.values[c]));
                    }
                }
                const Slice written = scores.add(q, k, decays);
                store_slice(chunk, first + half, q, k, written);
                if (quad() == 0) {
                    chunk.decay[channel / 4] = {decays[0].chunk, decays[1].chunk, decays[2].chunk,
                                                decays[3].chunk};
                }
            }
        }
        scores.finish();
        if constexpr (C::kPreparedAhead) beta = load_beta(run);
        const float strength = inputs.activations.strength(convert<float>(beta));
        UNROLLED_FOR (int odd = 0; odd < 2; odd++)
            store_rows(chunk, scratch, scores, odd, __shfl_sync(kWholeWarp, strength, odd, 2));
        solve_triangle(chunk.solve, scratch);
    }

  private:
    // Two slices of one token.
    struct Raw {
        Pack<T, 8> q, k;
        Pack<Gate, 8> g;
    };

    // One past the sequence's end reads as zeros, and has a gate that lets nothing decay.
    struct Token {
        bool exists;
        const T *q, *k;
        const Gate* g;
        HeadGate<typename C::GateForm> gate;

        INLINE Raw load_next(int slice) {
            const bool is_there =
                exists && (C::kKeyDim == C::kPaddedKeys || first_channel(slice) < C::kKeyDim);
            Raw raw = {load_next(q, is_there), load_next(k, is_there)};
            if constexpr (C::kChannelGates) raw.g = load_next(g, is_there);
            return raw;
        }
        template <class Element>
        static INLINE Pack<Element, 8> load_next(const Element*& row, bool is_there) {
            __builtin_assume(__isGlobal(row));
            const auto pack = is_there ? Pack<Element, 8>::load(row) : Pack<Element, 8>{};
            row = ptx::advance(row, 2 * kSliceChannels);
            return pack;
        }
        INLINE float head_decay(const HeadBias<C>& bias) const {
            return exists ? gate.decay(convert<float>(*g), bias.channels[0]) : 1.f;
        }
    };

    // Of the quad's even token in its even lanes, and of the odd one in the others.
    INLINE typename C::Beta load_beta(TokenRun run) const {
        const int odd = quad_lane() % 2;
        return run.has_mine(odd) ? *inputs.beta.at(run.batch, run.my_token(odd), head) : typename C::Beta{};
    }

    INLINE Token token(TokenRun run, int odd) const {
        const auto row = [&](const auto& view, int head, int channel) {
            const auto* even = view.at(run.batch, run.my_token(0), head) + channel;
            return odd ? even + view.stride[1] : even;
        };
        Token token = {run.has_mine(odd), row(inputs.q, key_head, first_channel(0)),
                       row(inputs.k, key_head, first_channel(0)),
                       row(inputs.g, head, C::kChannelGates ? first_channel(0) : 0)};
        if (token.exists) token.gate = gate;
        return token;
    }

    // By two neighbouring lanes.
    template <class Element>
    static INLINE void prefetch_row(const Element* row) {
        constexpr int kLine = ptx::kCacheLineBytes / sizeof(Element);
        UNROLLED_FOR (int first = 0; first < C::kKeyDim; first += 2 * kLine) {
            ptx::prefetch_to_l2(row + min(first + ptx::lane() % 2 * kLine, C::kKeyDim - 1));
        }
    }

    static INLINE void store_slice(Chunk& chunk, int slice, const Slice& q, const Slice& k,
                                   const Slice& written) {
        chunk.queries[slice][ptx::lane()] = q.rounded<T>();
        chunk.keys[slice][ptx::lane()] = k.rounded<T>();
        UNROLLED_FOR (int c = 0; c < 4; c++) {
            Floats& tokens = chunk.written_keys[slice][c / 2].at(2 * quad_lane() + c % 2, quad() / 2);
            const float mine[2] = {before_tf32(written.values[0][c]), before_tf32(written.values[1][c])};
            store_run<2>(tokens.values + quad() % 2 * 2, mine);
        }
    }

    // What belongs to this quad's even or odd token: its factors, its row of P, and its row of M's system.
    INLINE void store_rows(Chunk& chunk, TokenMatrix& system, const Scores& scores, int odd,
                           float strength) const {
        const Activations<C>& activations = inputs.activations;
        const int token = 2 * quad() + odd;
        const float r = activations.norm_factor(scores.keys.diagonal[odd]);
        const float beta_r = strength * r;
        Floats p = scores.queries.mine(odd), n = scores.keys.mine(odd);
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            p.values[i] = before_tf32(p.values[i]);
            n.values[i] = 4 * quad_lane() + i == token ? beta_r : beta_r * r * n.values[i];
        }
        chunk.scores.mine(odd) = p;
        system.mine(odd) = n;
        if (quad_lane() == 0) {
            chunk.key_factors[token / 4].values[token % 4] = r;
            chunk.query_factors[token / 4].values[token % 4] =
                activations.scale * activations.norm_factor(scores.query_squares[odd]);
        }
    }
};

}  // namespace cuspear::kda

// From the raw q, k, g and beta of one chunk and head to a PreparedChunk, by one warp.
//
// Options: kPaddedKeys, a multiple of 32; and those of inputs.cuh.
#pragma once
#include "kda/chunk_scores.cuh"
#include "kda/inputs.cuh"
#include "kda/token_run.cuh"
#include "ptx/address.cuh"

namespace cuspear::kda {

// A head's dt_bias and gate, in shared memory.
template <class C>
struct HeadBias {
    alignas(16) float channels[C::kPaddedKeys];
    HeadGate<typename C::GateForm> gate;

    // By one warp. Its readers must sync afterwards.
    INLINE void load(const Activations<C>& activations, int head) {
        UNROLLED_FOR (int c = 0; c < C::kPaddedKeys; c += kWarpSize) {
            channels[c + ptx::lane()] = activations.bias(head, c + ptx::lane());
        }
        if (ptx::lane() == 0) gate = activations.gate(head);
    }
};

// result = inverse(I + A) D, where `system` holds A below its diagonal and D on it; the two may be one.
// Forward substitution, a column for each lane: a series in A would cancel badly on repeated keys.
template <class T>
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
        result.row(i)[column / 4].values[column % 4] = as_operand<T>(x[i]);
    }
}

template <class C>
struct Preparer {
    using T = typename C::T;
    using Gate = typename C::Gate;
    using Chunk = ChunkOf<C>;

    const Inputs<C>& inputs;
    const HeadBias<C>& bias;
    int head;

    // Starts to bring the first chunk of `run` into L2.
    static INLINE void prefetch(const Inputs<C>& inputs, int head, TokenRun run) {
        const int row = ptx::lane() / 2, key_head = inputs.key_head(head);
        if (row >= run.length) return;
        prefetch_row(inputs.q.at(run.batch, run.token + row, key_head));
        prefetch_row(inputs.k.at(run.batch, run.token + row, key_head));
        if constexpr (C::kChannelGates) prefetch_row(inputs.g.at(run.batch, run.token + row, head));
        ptx::prefetch_to_l2(inputs.beta.at(run.batch, run.token + row, head));
    }

    // Prepares the first chunk of `run`. `scratch` is in shared memory, and may be chunk.solve.
    INLINE void prepare(Chunk& chunk, TokenMatrix& scratch, TokenRun run) const {
        const int token = run.my_token(0), key_head = inputs.key_head(head);
        Rows rows = {inputs.q.at(run.batch, token, key_head) + first_channel(0),
                     inputs.k.at(run.batch, token, key_head) + first_channel(0),
                     inputs.g.at(run.batch, token, head) + (C::kChannelGates ? first_channel(0) : 0)};
        Raw next[2];
        rows.load_next(next, inputs, run, 0);
        // A token past the end has a gate that lets nothing decay.
        decltype(bias.gate) gates[2] = {};
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
            if (run.has_mine(odd)) gates[odd] = bias.gate;
        }
        // There is no register to spare for it in the loop.
        volatile float& beta = scratch.mine(0).values[0];
        beta = convert<float>(load_beta(run));
        ChannelDecays decays[4];
        if constexpr (!C::kChannelGates) {
            const auto decay = [&](int odd) {
                return run.has_mine(odd) ? bias.gate.decay(convert<float>(rows.g[odd * inputs.g.stride[1]]),
                                                           bias.channels[0])
                                         : 1.f;
            };
            decays[0] = ChannelDecays::of(decay(0), decay(1));
            decays[1] = decays[2] = decays[3] = decays[0];
        }

        Scores<T> scores;
#pragma unroll 1
        for (int first = 0; first < Chunk::kSlices; first += kLoadedSlices) {
            const Raw raw[2] = {next[0], next[1]};
            if (first + kLoadedSlices < Chunk::kSlices)
                rows.load_next(next, inputs, run, first + kLoadedSlices);
            UNROLLED_FOR (int half = 0; half < kLoadedSlices; half++) {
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
                            ChannelDecays::of(gates[0].decay(raw[0].g[4 * half + c], biases.values[c]),
                                              gates[1].decay(raw[1].g[4 * half + c], biases.values[c]));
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
        const float strength = inputs.activations.strength(beta);
        UNROLLED_FOR (int odd = 0; odd < 2; odd++)
            store_rows(chunk, scratch, scores, odd, __shfl_sync(kWholeWarp, strength, odd, 2));
        solve_triangle<T>(chunk.solve, scratch);
    }

  private:
    static constexpr int kLoadedSlices = 4 / sizeof(T),
                         kLoaded = 4 * kLoadedSlices;  // In 16 bytes of a lane.

    // Those of one token.
    struct Raw {
        Pack<T, kLoaded> q, k;
        Pack<Gate, kLoaded> g;
    };

    // This lane's place in the rows of its even token. A token past the sequence's end reads as zeros.
    struct Rows {
        const T *q, *k;
        const Gate* g;

        INLINE void load_next(Raw (&raw)[2], const Inputs<C>& inputs, TokenRun run, int slice) {
            const auto load = [&](auto*& row, const auto& view, auto& even, auto& odd) {
                __builtin_assume(__isGlobal(row));
                even = load_channels<kLoaded, C>(row, first_channel(slice), run.has_mine(0));
                odd = load_channels<kLoaded, C>(ptx::advance(row, view.stride[1]), first_channel(slice),
                                                run.has_mine(1));
                row = ptx::advance(row, kLoadedSlices == 2 ? 2 * kSliceChannels
                                                           : slice_offset(slice + 1) - slice_offset(slice));
            };
            load(q, inputs.q, raw[0].q, raw[1].q);
            load(k, inputs.k, raw[0].k, raw[1].k);
            if constexpr (C::kChannelGates) load(g, inputs.g, raw[0].g, raw[1].g);
        }
    };

    // Of the quad's even token in its even lanes, and of the odd one in the others.
    INLINE typename C::Beta load_beta(TokenRun run) const {
        const int odd = quad_lane() % 2;
        return run.has_mine(odd) ? *inputs.beta.at(run.batch, run.my_token(odd), head) : typename C::Beta{};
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
        q.store<T>(chunk.queries[slice]);
        k.store<T>(chunk.keys[slice]);
        UNROLLED_FOR (int c = 0; c < 4; c++) {
            Floats& tokens = chunk.written_keys[slice][c / 2].at(2 * quad_lane() + c % 2, quad() / 2);
            const float mine[2] = {as_operand<T>(written.values[0][c]), as_operand<T>(written.values[1][c])};
            store_run<2>(tokens.values + quad() % 2 * 2, mine);
        }
    }

    // What belongs to this quad's even or odd token: its factors, its row of P, and its row of M's system.
    INLINE void store_rows(Chunk& chunk, TokenMatrix& system, const Scores<T>& scores, int odd,
                           float strength) const {
        const Activations<C>& activations = inputs.activations;
        const int token = 2 * quad() + odd;
        const float r = activations.norm_factor(scores.keys.diagonal[odd]);
        const float beta_r = strength * r;
        Floats p = scores.queries.mine(odd), n = scores.keys.mine(odd);
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            p.values[i] = as_operand<T>(p.values[i]);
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

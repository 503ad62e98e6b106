// The StateProducts (see channel.cuh) of 16 channels for each chunk of a span, by one warp, on tensor cores.
//
// They are sums over value columns, taken a strip at a time. For each strip, the warp rebuilds every chunk's
// S from the span's entry and every chunk's X from its exit, as accumulators that then serve as operands.
// Quad g has channels 2 g and 2 g + 1, and its lane q has tokens, or columns, 4 q to 4 q + 3.
#pragma once
#include "kda_backward/channel.cuh"

namespace cuspear::kda {

// A strip of one chunk's U, B or Y. Two neighbouring tokens are interleaved, so that both ways of reading it
// load whole operands, and the permutation within each such pair spares bank conflicts.
struct alignas(16) StripRows {
    float data[kChunkTokens * kStripColumns];

    // Where the two tokens of `pair` have column `n` of the first or second tile of accumulators.
    static INLINE int index(int pair, int tile, int n) {
        return 32 * pair + ((16 * tile + 2 * n) ^ (pair % 2 * 16) ^ (pair / 2 * 8));
    }
    // Sets one of the four columns of this lane.
    INLINE void set(int token, int column, float value) {
        data[index(token / 2, column / 2, 2 * quad_lane() + column % 2) + token % 2] = value;
    }
    // The A operand [token, column] of a sum over the columns of a tile.
    INLINE Floats over_columns(int tile) const {
        return *reinterpret_cast<const Floats*>(data + index(quad(), tile, 2 * quad_lane()));
    }
    // The B operand [token, column] of a sum over the first or second two tokens of each lane.
    INLINE Run<float, 2> over_tokens(int step, int tile) const {
        return *reinterpret_cast<const Run<float, 2>*>(data + index(2 * quad_lane() + step, tile, quad()));
    }
};

// Accumulators [token, channel] of 16 each: 4 r + 2 odd + e is token 2 g + odd and channel 4 q + 2 e + r.
struct ProductTile {
    float d[8];

    template <class Element, int kPitch>
    INLINE void store(Element (&matrix)[kChunkTokens][kPitch], int first_channel) const {
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
            const float row[4] = {d[2 * odd], d[2 * odd + 4], d[2 * odd + 1], d[2 * odd + 5]};
            store_run<4>(&matrix[2 * quad() + odd][first_channel + 4 * quad_lane()], row);
        }
    }
};

// A lane's part of Qp, Kp or Kr: for each two of its tokens, the A operand of a sum over tokens.
struct Weights {
    Floats pairs[2];

    INLINE float& at(int token, int channel) { return pairs[token / 2].values[token % 2 * 2 + channel]; }
};

// Accumulators [channel, column]: 4 tile + 2 r + e is channel 2 g + r and column 4 q + 2 tile + e.
struct StripTile {
    float d[8];

    // sum += rows this'
    template <class T>
    INLINE void add_products_to(ProductTile& sum, const StripRows& rows) const {
        const Floats channels[2] = {{d[0], d[1], d[4], d[5]}, {d[2], d[3], d[6], d[7]}};
        multiply_add_floats<T>(sum.d, {rows.over_columns(0), rows.over_columns(1)}, channels);
    }

    // this += weights' rows
    template <class T>
    INLINE void add_rows(const Weights& weights, const StripRows& rows) {
        Floats columns[2];
        UNROLLED_FOR (int tile = 0; tile < 2; tile++) {
            const auto first = rows.over_tokens(0, tile), second = rows.over_tokens(1, tile);
            columns[tile] = {first.values[0], first.values[1], second.values[0], second.values[1]};
        }
        multiply_add_floats<T>(d, {weights.pairs[0], weights.pairs[1]}, columns);
    }

    INLINE void scale(const float (&factors)[2]) {
        UNROLLED_FOR (int i = 0; i < 8; i++) d[i] *= factors[i / 2 % 2];
    }

    template <class T>
    INLINE Pack<T, 8> packed() const {
        Pack<T, 8> pack;
        if constexpr (kIsHalf<T>) {
            ptx::round_fragment<T>(pack.words, d);
        } else {
            UNROLLED_FOR (int i = 0; i < 8; i++) pack.set_raw(i, d[i]);
        }
        return pack;
    }

    template <class T>
    static INLINE StripTile of_recorded(const Pack<T, 8>& state) {
        StripTile tile;
        UNROLLED_FOR (int i = 0; i < 8; i++) tile.d[i / 4 * 4 + i % 2 * 2 + i / 2 % 2] = state[i];
        return tile;
    }
    // With tokens in the place of channels.
    static INLINE StripTile of_rows(const StripRows& rows) {
        const Floats first = rows.over_columns(0), second = rows.over_columns(1);
        return {first.values[0],  first.values[2],  first.values[1],  first.values[3],
                second.values[0], second.values[2], second.values[1], second.values[3]};
    }
};

struct ChunkRows {
    StripRows u, y, b;
};

// A lane's two channels of its four tokens in each chunk of a span, or one channel for a head's gate.
template <class C, class Element, int kChannels, int kChunks>
struct RawRows {
    Pack<Element, kChannels> chunks[kChunks][4];

    INLINE RawRows(const View<const Element, 4>& view, TokenRun run, int head, int channel) {
        const Element* source = view.at(run.batch, run.token + 4 * quad_lane(), head, channel);
        const int length = run.length - 4 * quad_lane();
        UNROLLED_FOR (int n = 0; n < kChunks; n++) {
            UNROLLED_FOR (int t = 0; t < 4; t++) {
                __builtin_assume(__isGlobal(source));
                const bool exists = n * kChunkTokens + t < length;
                if constexpr (kChannels == 1) {
                    chunks[n][t] = exists ? Pack<Element, 1>::load(source) : Pack<Element, 1>{};
                } else {
                    chunks[n][t] = load_channels<kChannels, C>(source, channel, exists);
                }
                source = ptx::advance(source, (t < 3 ? 1 : kChunkTokens - 3) * view.stride[1]);
            }
        }
    }
};

// A lane's part of Qp, Kp and Kr, and its channels' decays across the chunk.
struct ChunkWeights {
    Weights queries, keys, written;
    float decay[2];

    template <class T, class Gate, int kGates, class Form>
    INLINE ChunkWeights(const Pack<T, 2> (&q)[4], const Pack<T, 2> (&k)[4], const Pack<Gate, kGates> (&g)[4],
                        HeadGate<Form> gate, const float (&bias)[2], int length) {
        UNROLLED_FOR (int c = 0; c < 2; c++) {
            float decays[4];
            UNROLLED_FOR (int t = 0; t < 4; t++) {
                const float value = gate.decay(g[t][c % kGates], bias[c % kGates]);
                decays[t] = 4 * quad_lane() + t < length ? value : 1.f;
            }
            float before = as_operand<T>(1.f), after = before;
            decay[c] = decays[0] * decays[1] * (decays[2] * decays[3]);
            UNROLLED_FOR (int distance = 1; distance <= 2; distance *= 2) {
                const float other = __shfl_xor_sync(kWholeWarp, decay[c], distance);
                const bool is_later = quad_lane() & distance;
                before *= is_later ? other : 1.f;
                after *= is_later ? 1.f : other;
                decay[c] *= other;
            }
            UNROLLED_FOR (int t = 0; t < 4; t++) {
                before *= decays[t];
                queries.at(t, c) = q[t][c] * before;
                keys.at(t, c) = k[t][c] * before;
                written.at(3 - t, c) = k[3 - t][c] * after;
                after *= decays[3 - t];
            }
        }
    }
};

// A thread's ChunkWeights, in shared memory. The last chunk's Kr and the first one's Qp and Kp are never
// needed. The size is an odd multiple of 16 bytes, which spares bank conflicts.
template <int kChunks>
struct Parked {
    static constexpr int kLinks = kChunks > 1 ? kChunks - 1 : 1;  // An array cannot be empty.
    Weights written[kLinks], later_queries[kLinks], later_keys[kLinks];
    float decays[6][2];  // The first kChunks; the rest is padding.
};

// A warp's StateProducts of one chunk.
struct ChunkProducts {
    ProductTile queries, keys, written;
    float through[2];  // This lane's share, for the channels of its quad.
};

template <class T, int kChunks, class State>
INLINE void add_strip(ChunkProducts (&products)[kChunks], const Parked<kChunks>& parked,
                      const ChunkRows (&rows)[kChunks], const Pack<State, 8>& entry,
                      const Pack<State, 8>& exit) {
    StripTile s = StripTile::of_recorded(entry);
    Pack<T, 8> earlier[kChunks];  // Each chunk's S, which 16 bits keep in half the registers.
    UNROLLED_FOR (int n = 0; n < kChunks; n++) {
        s.add_products_to<T>(products[n].queries, rows[n].y);
        s.add_products_to<T>(products[n].keys, rows[n].b);
        earlier[n] = s.packed<T>();
        if (n == kChunks - 1) break;
        s.scale(parked.decays[n]);
        s.add_rows<T>(parked.written[n], rows[n].u);
    }
    StripTile x = StripTile::of_recorded(exit);
    UNROLLED_FOR (int n = kChunks - 1; n >= 0; n--) {
        x.add_products_to<T>(products[n].written, rows[n].u);
        UNROLLED_FOR (int i = 0; i < 8; i++) products[n].through[i / 2 % 2] += earlier[n][i] * x.d[i];
        if (n == 0) break;
        x.scale(parked.decays[n]);
        x.add_rows<T>(parked.later_queries[n - 1], rows[n].y);
        x.add_rows<T>(parked.later_keys[n - 1], rows[n].b);
    }
}

}  // namespace cuspear::kda

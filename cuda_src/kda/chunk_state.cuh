// A warp's strip of the state, and its step through a PreparedChunk.
//
// Value columns are independent, so a warp owns 16 of them. It holds them transposed, as fp32 accumulators
// [column, channel]; then each product's result is the next one's A operand and never leaves the registers.
// Row 8 h + 2 q + e of the accumulators is column 4 q + 2 h + e, so that a lane moves 8 bytes of v and out.
#pragma once
#include "kda/chunk_scores.cuh"
#include "ptx/address.cuh"
#include "ptx/fragment.cuh"
#include "ptx/math.cuh"

namespace cuspear::kda {

constexpr int kStripColumns = 16;

// Columns 4 quad_lane() and on of one token of a strip.
using StripRow = Run<u32, 2>;

// Accumulators [column, token]. A lane has two columns of tokens 4 quad_lane() and on.
struct TokenStrip {
    float d[8];

    static INLINE constexpr int token_of(int i) { return i % 2 * 2 + i / 4; }

    template <class T>
    static INLINE TokenStrip from_rows(const StripRow (&rows)[2]) {
        TokenStrip strip;
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            const u32 word = ptx::transposed(rows[i / 2].values[i % 2]);
            UNROLLED_FOR (int half = 0; half < 2; half++)
                strip.d[2 * i + half] = ptx::unpack_half<T>(word, half);
        }
        return strip;
    }
    template <class T>
    INLINE void to_rows(StripRow (&rows)[2]) const {
        const Words words = rounded<T>(d);
        UNROLLED_FOR (int i = 0; i < 4; i++) rows[i / 2].values[i % 2] = ptx::transposed(words.values[i]);
    }

    // 16 x 16 accumulators as an A operand.
    template <class T>
    static INLINE Words rounded(const float (&d)[8]) {
        Words words;
        UNROLLED_FOR (int i = 0; i < 4; i++) words.values[i] = ptx::pack_pair<T>(d[2 * i], d[2 * i + 1]);
        return words;
    }

    // this += matrix x, over tokens. In tf32, as the terms of these sums cancel when keys repeat.
    INLINE void add_product(const Floats (&matrix)[2], const TokenStrip& x) {
        UNROLLED_FOR (int step = 0; step < 2; step++) {
            u32 a[4];
            UNROLLED_FOR (int i = 0; i < 4; i++) a[i] = __float_as_uint(before_tf32(x.d[2 * i + step]));
            UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
                const float* b = matrix[odd].values + 2 * step;
                ptx::mma<float>(d + 4 * odd, a, __float_as_uint(b[0]), __float_as_uint(b[1]));
            }
        }
    }
};

template <class T, int kKeyDim>
struct StateStrip {
    using Chunk = PreparedChunk<kKeyDim>;
    float slices[Chunk::kSlices][8] = {};

    // Calls visit(value, channel, column) for each of this lane's elements.
    template <class Visit>
    INLINE void for_each(Visit visit) {
        UNROLLED_FOR (int slice = 0; slice < Chunk::kSlices; slice++) {
            UNROLLED_FOR (int i = 0; i < 8; i++) {
                const int column = quad() / 2 * 4 + i / 2 % 2 * 2 + quad() % 2;
                visit(slices[slice][i], first_channel(slice) + channel_of(i), column);
            }
        }
    }

    // Takes in a chunk with the values `v`, and returns its output.
    INLINE TokenStrip advance(const Chunk& chunk, TokenStrip v) {
        TokenStrip recalled = {}, out = {}, u = {};
        UNROLLED_FOR (int slice = 0; slice < Chunk::kSlices; slice++) {
            const Words state = TokenStrip::rounded<T>(slices[slice]);
            multiply_add<T>(recalled.d, state, Words(chunk.keys[slice][ptx::lane()]));
            multiply_add<T>(out.d, state, Words(chunk.queries[slice][ptx::lane()]));
            const Floats decay = chunk.decay[first_channel(slice) / 4];
            UNROLLED_FOR (int i = 0; i < 8; i++) slices[slice][i] *= decay.values[channel_of(i)];
        }

        const Floats r = chunk.key_factors[quad_lane()], s = chunk.query_factors[quad_lane()];
        UNROLLED_FOR (int i = 0; i < 8; i++) v.d[i] -= r.values[TokenStrip::token_of(i)] * recalled.d[i];
        u.add_product({chunk.solve.mine(0), chunk.solve.mine(1)}, v);
        out.add_product({chunk.scores.mine(0), chunk.scores.mine(1)}, u);
        UNROLLED_FOR (int i = 0; i < 8; i++) {
            out.d[i] *= s.values[TokenStrip::token_of(i)];
            if constexpr (kSame<T, f16>) u.d[i] *= ptx::reciprocal(r.values[TokenStrip::token_of(i)]);
        }
        write(chunk, TokenStrip::rounded<T>(u.d));
        return out;
    }

  private:
    static INLINE constexpr int channel_of(int i) { return i / 4 * 2 + i % 2; }

    // S += Kr' U
    INLINE void write(const Chunk& chunk, const Words& u) {
        const u32 my_row = ptx::shared_address(chunk.written_keys) + 16 * ptx::lane();
        UNROLLED_FOR (int slice = 0; slice < Chunk::kSlices; slice++) {
            Words keys;
            ptx::load_matrices<true>(keys.values, my_row + slice * sizeof(chunk.written_keys[0]));
            multiply_add<T>(slices[slice], u, keys);
        }
    }
};

}  // namespace cuspear::kda

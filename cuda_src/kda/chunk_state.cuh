// A warp's strip of the state, and its step through a PreparedChunk.
//
// Value columns are independent, so a warp owns 16 of them. It holds them transposed, as fp32 accumulators
// [column, channel]; then each product's result is the next one's A operand and never leaves the registers.
// Row 8 h + 2 q + e of the accumulators is column 4 q + 2 h + e, so that a lane moves 8 bytes of v and out.
#pragma once
#include "kda/chunk.cuh"
#include "ptx/address.cuh"
#include "ptx/fragment.cuh"

namespace cuspear::kda {

constexpr int kStripColumns = 16;

// Columns 4 quad_lane() and on of one token of a strip.
using StripRow = Run<u32, 2>;

// 16 x 16 accumulators as an A operand.
template <class T>
INLINE Words rounded(const float (&d)[8]) {
    Words words;
    ptx::round_fragment<T>(words.values, d);
    return words;
}

// d (16 x 16) += a b
template <class T>
INLINE void multiply_add(float (&d)[8], const Words& a, const Words b) {
    ptx::mma<T>(d, a.values, b.values[0], b.values[1]);
    ptx::mma<T>(d + 4, a.values, b.values[2], b.values[3]);
}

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

    // sum (16 x 8) += this b, where `b` is this lane's tokens of column quad() of a matrix [token, 8].
    INLINE void add_product_to(float* sum, const Floats b) const {
        UNROLLED_FOR (int step = 0; step < 2; step++) {
            Floats a;
            UNROLLED_FOR (int i = 0; i < 4; i++) a.values[i] = before_tf32(d[2 * i + step]);
            multiply_add_tf32(sum, a, b.values[2 * step], b.values[2 * step + 1]);
        }
    }
    INLINE void scale_tokens(const Floats factors, float scale = 1.f) {
        UNROLLED_FOR (int i = 0; i < 8; i++) d[i] *= scale * factors.values[token_of(i)];
    }
    // this += matrix x, over tokens.
    INLINE void add_product(const TokenMatrix& matrix, const TokenStrip& x) {
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) x.add_product_to(d + 4 * odd, matrix.mine(odd));
    }
};

// Options: T, kKeyDim, kPaddedKeys.
template <class C>
struct StateStrip {
    using T = typename C::T;
    using Chunk = PreparedChunk<C::kPaddedKeys>;
    float slices[Chunk::kSlices][8] = {};

    // Calls visit(value, its place in memory) for each of this lane's elements. `stored` is the strip's
    // first, in an array [sequence, head, channel, column].
    template <class Float, class Visit>
    INLINE void for_each(Float* stored, const i64 (&stride)[4], Visit visit) {
        stored += first_channel(0) * stride[2] + (quad() / 2 * 4 + quad() % 2) * stride[3];
        UNROLLED_FOR (int slice = 0; slice < Chunk::kSlices; slice++) {
            const bool exists = C::kKeyDim == C::kPaddedKeys || first_channel(slice) < C::kKeyDim;
            UNROLLED_FOR (int c = 0; c < 4; c++) {
                const int i = c / 2 * 4 + c % 2;
                if (exists)
                    visit(slices[slice][i], *stored), visit(slices[slice][i + 2], stored[2 * stride[3]]);
                stored = ptx::advance(stored, (c == 3 && slice % 2 ? 32 - 7 : 1) * stride[2]);
            }
        }
    }

    INLINE void decay(const Chunk& chunk, int slice) {
        const Floats factors = chunk.decay[first_channel(slice) / 4];
        UNROLLED_FOR (int i = 0; i < 8; i++) slices[slice][i] *= factors.values[i / 4 * 2 + i % 2];
    }

    // Takes in a chunk with the values `v`. Returns O if kReads, and else U.
    template <bool kReads>
    INLINE TokenStrip take_in(const Chunk& chunk, TokenStrip v) {
        TokenStrip recalled = {}, out = {}, u = {};
        UNROLLED_FOR (int slice = 0; slice < Chunk::kSlices; slice++) {
            const Words state = rounded<T>(slices[slice]);
            multiply_add<T>(recalled.d, state, chunk.keys[slice][ptx::lane()]);
            if constexpr (kReads) multiply_add<T>(out.d, state, chunk.queries[slice][ptx::lane()]);
            decay(chunk, slice);
        }

        const Floats r = chunk.key_factors[quad_lane()];
        UNROLLED_FOR (int i = 0; i < 8; i++) v.d[i] -= r.values[TokenStrip::token_of(i)] * recalled.d[i];
        u.add_product(chunk.solve, v);
        if constexpr (kReads) {
            out.add_product(chunk.scores, u);
            out.scale_tokens(chunk.query_factors[quad_lane()]);
        }
        UNROLLED_FOR (int slice = 0; slice < Chunk::kSlices; slice++) {
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                u.add_product_to(slices[slice] + 4 * half,
                                 chunk.written_keys[slice][half].at(quad(), quad_lane()));
            }
        }
        return kReads ? out : u;
    }
};

}  // namespace cuspear::kda

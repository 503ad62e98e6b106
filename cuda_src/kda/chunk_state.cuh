// A warp's strip of the state, and its step through a PreparedChunk.
//
// Value columns are independent, so a warp owns 16 of them. It holds them transposed, as fp32 accumulators
// [column, channel]; then each product's result is the next one's A operand and never leaves the registers.
// Row 8 h + 2 q + e of the accumulators is column 4 q + 2 h + e, so that a lane moves 4 columns of v and out.
#pragma once
#include "kda/token_run.cuh"
#include "ptx/address.cuh"
#include "ptx/fragment.cuh"

namespace cuspear::kda {

constexpr int kStripColumns = 16;

// Columns 4 quad_lane() and on of one token of a strip.
template <class T>
using StripRow = Run<u32, sizeof(T)>;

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

// As ptx::transposed, for two neighbouring floats.
INLINE void transpose_pair(u32* target, const u32* source) {
    const u32 low = ptx::transposed(__byte_perm(source[0], source[1], 0x5410));
    const u32 high = ptx::transposed(__byte_perm(source[0], source[1], 0x7632));
    target[0] = __byte_perm(low, high, 0x5410), target[1] = __byte_perm(low, high, 0x7632);
}

// Accumulators [column, token]. A lane has two columns of tokens 4 quad_lane() and on.
struct TokenStrip {
    float d[8];

    static INLINE constexpr int token_of(int i) { return i % 2 * 2 + i / 4; }

    template <class T>
    static INLINE TokenStrip from_rows(const StripRow<T> (&rows)[2]) {
        TokenStrip strip;
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            Pack<T, 2> pair;
            if constexpr (kIsHalf<T>) {
                pair.words[0] = ptx::transposed(rows[i / 2].values[i % 2]);
            } else {
                transpose_pair(pair.words, rows[i / 2].values + i % 2 * 2);
            }
            strip.d[2 * i] = pair[0], strip.d[2 * i + 1] = pair[1];
        }
        return strip;
    }
    template <class T>
    INLINE void to_rows(StripRow<T> (&rows)[2]) const {
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            if constexpr (kIsHalf<T>) {
                rows[i / 2].values[i % 2] = ptx::transposed(ptx::pack_pair<T>(d[2 * i], d[2 * i + 1]));
            } else {
                const u32 pair[2] = {__float_as_uint(d[2 * i]), __float_as_uint(d[2 * i + 1])};
                transpose_pair(rows[i / 2].values + i % 2 * 2, pair);
            }
        }
    }

    // Writes those of this lane's two tokens that the first chunk of `run` has.
    template <class T>
    INLINE void store(T* even_row, i64 stride, TokenRun run) const {
        StripRow<T> rows[2];
        to_rows<T>(rows);
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
            if (run.has_mine(odd)) *reinterpret_cast<StripRow<T>*>(even_row + odd * stride) = rows[odd];
        }
    }

    // sum += this b, where b[n] is this lane's tokens of column quad() of a matrix [token, 8].
    template <class T>
    INLINE void add_product_to(float (&sum)[8], const Floats (&b)[2]) const {
        Floats a[2];
        UNROLLED_FOR (int i = 0; i < 8; i++) a[i % 2].values[i / 2] = as_operand<T>(d[i]);
        multiply_add_floats<T>(sum, a, b);
    }
    INLINE void scale_tokens(const Floats factors, float scale = 1.f) {
        UNROLLED_FOR (int i = 0; i < 8; i++) d[i] *= scale * factors.values[token_of(i)];
    }
    // this += matrix x, over tokens.
    template <class T = bf16>
    INLINE void add_product(const TokenMatrix& matrix, const TokenStrip& x) {
        x.add_product_to<T>(d, {matrix.mine(0), matrix.mine(1)});
    }
};

// Options: T, kKeyDim, kPaddedKeys.
template <class C>
struct StateStrip {
    using T = typename C::T;
    using Chunk = ChunkOf<C>;
    float slices[Chunk::kSlices][8] = {};

    // Calls visit(value, its place in memory) for each of this lane's elements. `stored` is the strip's
    // first, in an array [sequence, head, channel, column], and `columns` exist from there on.
    template <class Float, class Visit>
    INLINE void for_each(Float* stored, const i64 (&stride)[4], int columns, Visit visit) {
        const Corner corner;
        stored += corner.channel * stride[2] + corner.column * stride[3];
        UNROLLED_FOR (int slice = 0; slice < Chunk::kSlices; slice++) {
            UNROLLED_FOR (int c = 0; c < 4; c++) {
                UNROLLED_FOR (int second = 0; second < 2; second++) {
                    if (corner.has_channel(slice, c) && corner.column + 2 * second < columns)
                        visit(slices[slice][place(c, second)], stored[2 * second * stride[3]]);
                }
                stored = ptx::advance(stored, (c == 3 && slice % 2 ? 32 - 7 : 1) * stride[2]);
            }
        }
    }

    // From and to scratch memory [column, padded channel].
    INLINE void load_by_columns(const float* strip) {
        const Corner corner;
        UNROLLED_FOR (int i = 0; i < 2 * Chunk::kSlices; i++) {
            const Floats x = *reinterpret_cast<const Floats*>(corner.by_columns(strip, i / 2, i % 2));
            UNROLLED_FOR (int c = 0; c < 4; c++) slices[i / 2][place(c, i % 2)] = x.values[c];
        }
    }
    INLINE void store_by_columns(float* strip) const {
        const Corner corner;
        UNROLLED_FOR (int i = 0; i < 2 * Chunk::kSlices; i++) {
            Floats x;
            UNROLLED_FOR (int c = 0; c < 4; c++) x.values[c] = slices[i / 2][place(c, i % 2)];
            *reinterpret_cast<Floats*>(corner.by_columns(strip, i / 2, i % 2)) = x;
        }
    }

    INLINE void set_to_identity(int first_column) {
        const Corner corner;
        const int diagonal = first_column + corner.column - corner.channel;
        UNROLLED_FOR (int slice = 0; slice < Chunk::kSlices; slice++) {
            UNROLLED_FOR (int i = 0; i < 8; i++) {
                const int c = i / 2, second = i % 2;
                slices[slice][place(c, second)] =
                    corner.has_channel(slice, c) && slice_offset(slice) + c - 2 * second == diagonal;
            }
        }
    }

    INLINE void decay(const Chunk& chunk, int slice) {
        const Floats factors = chunk.decay[first_channel(slice) / 4];
        UNROLLED_FOR (int i = 0; i < 8; i++) slices[slice][i] *= factors.values[i / 4 * 2 + i % 2];
    }

    // sum += a slice of Qp or Kp, times that of the state.
    INLINE void add_product_to(TokenStrip& sum, int slice, const typename Chunk::Operands& operands) const {
        if constexpr (kIsHalf<T>) {
            multiply_add<T>(sum.d, rounded<T>(slices[slice]), operands[ptx::lane()]);
        } else {
            add_float_product_to(sum, slice, {operands[0][ptx::lane()], operands[1][ptx::lane()]});
        }
    }
    INLINE void add_float_product_to(TokenStrip& sum, int slice, const Floats (&tokens)[2]) const {
        const float* s = slices[slice];
        multiply_add_floats<T>(sum.d, {{s[0], s[2], s[1], s[3]}, {s[4], s[6], s[5], s[7]}}, tokens);
    }

    // Takes in a chunk with the values `v`. Returns O if kReads, and else U.
    template <bool kReads>
    INLINE TokenStrip take_in(const Chunk& chunk, TokenStrip v) {
        TokenStrip recalled = {}, out = {}, u = {};
        UNROLLED_FOR (int slice = 0; slice < Chunk::kSlices; slice++) {
            add_product_to(recalled, slice, chunk.keys[slice]);
            if constexpr (kReads) add_product_to(out, slice, chunk.queries[slice]);
            if constexpr (kIsHalf<T>) decay(chunk, slice);
        }

        const Floats r = chunk.key_factors[quad_lane()];
        UNROLLED_FOR (int i = 0; i < 8; i++) v.d[i] -= r.values[TokenStrip::token_of(i)] * recalled.d[i];
        u.add_product<T>(chunk.solve, v);
        if constexpr (kReads) {
            out.add_product<T>(chunk.scores, u);
            out.scale_tokens(chunk.query_factors[quad_lane()]);
        }
        UNROLLED_FOR (int slice = 0; slice < Chunk::kSlices; slice++) {
            if constexpr (!kIsHalf<T>) decay(chunk, slice);  // It joins the addition that follows.
            const WrittenKeys(&keys)[2] = chunk.written_keys[slice];
            u.add_product_to<T>(slices[slice],
                                {keys[0].at(quad(), quad_lane()), keys[1].at(quad(), quad_lane())});
        }
        return kReads ? out : u;
    }

  private:
    // This lane's first channel and column; its second column is 2 further. They are worked out anew each
    // time, or else all that follows from them would be kept in registers throughout the scans.
    struct Corner {
        int lane = ptx::fresh_lane();
        int channel = lane % 4 * 8, column = lane / 8 * 4 + lane / 4 % 2;

        INLINE bool has_channel(int slice, int c) const {
            return C::kKeyDim == C::kPaddedKeys || channel + slice_offset(slice) + c < C::kKeyDim;
        }
        template <class Float>
        INLINE Float* by_columns(Float* strip, int slice, int second) const {
            return strip + (column * C::kPaddedKeys + channel) +
                   (2 * second * C::kPaddedKeys + slice_offset(slice));
        }
    };

    // Where in a slice this lane has its channel c of its first or second column.
    static INLINE constexpr int place(int c, int second) { return c / 2 * 4 + 2 * second + c % 2; }
};

}  // namespace cuspear::kda

// A chunk's N, P, Qp, Kp and Kr (see chunk.cuh), by one warp, for any decays in [0, 1].
//
// As a matrix product, N needs e(i, j) = f(i) b(j), and the usual b(j) = 1 / e(j, -1) overflows. So the
// chunk is built up from blocks of 2, 4, 8 and 16 tokens. Where two halves are joined, f is the decay since
// the later half began and b the decay until the earlier half ends. Both are products of decays: nothing is
// divided, no logarithms cancel, and no token's result depends on a later token.
#pragma once
#include "kda/chunk.cuh"

namespace cuspear::kda {

constexpr int kJoins = 3;  // Across quads; the two tokens of a quad are joined within each lane.

INLINE bool in_later_half(int join) { return quad() >> join & 1; }

INLINE float quad_sum(float x) {
    x += __shfl_xor_sync(kWholeWarp, x, 1);
    return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

// One channel's decays, as a lane needs them.
struct ChannelDecays {
    float token[2];
    float other_half[kJoins];  // Across the half that this lane's tokens are not in.
    float chunk;

    static INLINE ChannelDecays of(float even, float odd) {
        ChannelDecays decays = {{even, odd}, {}, even * odd};
        UNROLLED_FOR (int join = 0; join < kJoins; join++) {
            decays.other_half[join] = __shfl_xor_sync(kWholeWarp, decays.chunk, 4 << join);
            decays.chunk *= decays.other_half[join];
        }
        return decays;
    }
};

// A lane's part of 16 tokens x 16 channels: [even or odd token][channel].
struct Slice {
    float values[2][4];

    INLINE Floats token(int odd) const {
        return {values[odd][0], values[odd][1], values[odd][2], values[odd][3]};
    }

    // As a PreparedChunk's Operands.
    template <class T, class Operands>
    INLINE void store(Operands& operands) const {
        if constexpr (kIsHalf<T>) {
            Words words;
            UNROLLED_FOR (int i = 0; i < 4; i++)
                words.values[i] = ptx::pack_pair<T>(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
            operands[ptx::lane()] = words;
        } else {
            UNROLLED_FOR (int odd = 0; odd < 2; odd++) operands[odd][ptx::lane()] = token(odd);
        }
    }
    INLINE void scale_if(bool wanted, int channel, float factor) {
        UNROLLED_FOR (auto& token : values)
            token[channel] = wanted ? token[channel] * factor : token[channel];
    }
};

// d[i, j] += sum(a_i b_j)
template <class T>
INLINE void add_dot_products(float (&d)[8], const Slice& a, const Slice& b) {
    Floats rows[2];
    UNROLLED_FOR (int i = 0; i < 8; i++) rows[i / 4].values[i % 4] = a.values[i % 2][i / 2];
    multiply_add_floats<T, 2>(d, rows, {b.token(0), b.token(1)});
}

// The lower triangle of sum(x_i k_j e(i, j)), summed slice by slice.
template <class T>
struct Triangle {
    // A join's products are right only where i and j lie in the two halves that it joins. With 16-bit data
    // tensor cores sum them all, each join's apart; float32 is added by hand, and only where it is right.
    static constexpr int kSums = kIsHalf<T> ? kJoins : 1;
    float joins[kSums][8] = {};
    float diagonal[2] = {}, odd_by_even = 0.f;  // Of this quad's tokens.

    INLINE void add(int join, const Slice& x, const Slice& written) {
        if constexpr (kIsHalf<T>) {
            add_dot_products<T>(joins[join], x, written);
        } else {
            float products[8];
            UNROLLED_FOR (float& product : products) product = -0.f;  // Which the compiler need not add.
            add_dot_products<T>(products, x, written);
            UNROLLED_FOR (int i = 0; i < 8; i++) {
                if ((quad() ^ (2 * quad_lane() + i % 2)) >> join == 1) joins[0][i] += products[i];
            }
        }
    }

    INLINE void finish() {
        UNROLLED_FOR (float& sum : diagonal) sum = quad_sum(sum);
        odd_by_even = quad_sum(odd_by_even);
    }

    // As TokenMatrix::mine.
    INLINE Floats mine(int odd) const {
        Floats row;
        UNROLLED_FOR (int column = 0; column < 4; column++) {
            const int its_quad = 2 * quad_lane() + column / 2, its_odd = column % 2;
            float value = odd == its_odd ? diagonal[odd] : odd ? odd_by_even : 0.f;
            UNROLLED_FOR (int join = 0; join < kSums; join++) {
                if ((quad() ^ its_quad) >> join) value = joins[join][4 * its_odd + 2 * odd + column / 2];
            }
            row.values[column] = its_quad > quad() ? 0.f : value;
        }
        return row;
    }
};

template <class T>
struct Scores {
    Triangle<T> queries, keys;  // P; N, with the keys' squared lengths on its diagonal.
    float query_squares[2] = {};

    // Adds a slice, and turns q into Qp and k into Kp. Returns Kr.
    INLINE Slice add(Slice& q, Slice& k, const ChannelDecays (&decays)[4]) {
        Slice written = k;
        UNROLLED_FOR (int c = 0; c < 4; c++) {
            UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
                query_squares[odd] += q.values[odd][c] * q.values[odd][c];
                queries.diagonal[odd] += q.values[odd][c] * k.values[odd][c];
                keys.diagonal[odd] += k.values[odd][c] * k.values[odd][c];
            }
            written.values[0][c] *= decays[c].token[1];
            queries.odd_by_even += q.values[1][c] * written.values[0][c];
            keys.odd_by_even += k.values[1][c] * written.values[0][c];
            const float since_start[2] = {decays[c].token[0], decays[c].token[0] * decays[c].token[1]};
            UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
                q.values[odd][c] *= since_start[odd];
                k.values[odd][c] *= since_start[odd];
            }
        }
        UNROLLED_FOR (int join = 0; join < kJoins; join++) {
            queries.add(join, q, written);
            keys.add(join, k, written);
            UNROLLED_FOR (int c = 0; c < 4; c++) {
                q.scale_if(in_later_half(join), c, decays[c].other_half[join]);
                k.scale_if(in_later_half(join), c, decays[c].other_half[join]);
                written.scale_if(!in_later_half(join), c, decays[c].other_half[join]);
            }
        }
        return written;
    }

    INLINE void finish() {
        queries.finish();
        keys.finish();
        UNROLLED_FOR (float& sum : query_squares) sum = quad_sum(sum);
    }
};

}  // namespace cuspear::kda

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

    // As a 16-bit B operand.
    template <class T>
    INLINE Words rounded() const {
        Words words;
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            words.values[i] = ptx::pack_pair<T>(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
        }
        return words;
    }
    INLINE void scale_if(bool wanted, int channel, float factor) {
        UNROLLED_FOR (auto& token : values)
            token[channel] = wanted ? token[channel] * factor : token[channel];
    }
};

// d[i, j] += sum(a_i b_j)
INLINE void add_dot_products(float (&d)[8], const Slice& a, const Slice& b) {
    UNROLLED_FOR (int c = 0; c < 4; c += 2) {
        const Floats rows = {a.values[0][c], a.values[1][c], a.values[0][c + 1], a.values[1][c + 1]};
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
            multiply_add_tf32(d + 4 * odd, rows, b.values[odd][c], b.values[odd][c + 1]);
        }
    }
}

// The lower triangle of sum(x_i k_j e(i, j)), summed slice by slice.
struct Triangle {
    float joins[kJoins][8] = {};  // Each is right only where i and j lie in the two halves that it joins.
    float diagonal[2] = {}, odd_by_even = 0.f;  // Of this quad's tokens.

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
            UNROLLED_FOR (int join = 0; join < kJoins; join++) {
                if ((quad() ^ its_quad) >> join) value = joins[join][4 * its_odd + 2 * odd + column / 2];
            }
            row.values[column] = its_quad > quad() ? 0.f : value;
        }
        return row;
    }
};

struct Scores {
    Triangle queries, keys;  // P; N, with the keys' squared lengths on its diagonal.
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
            add_dot_products(queries.joins[join], q, written);
            add_dot_products(keys.joins[join], k, written);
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
